"""From a conversation to the text of its prompt, with the template's control tokens marked."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..errors import HdccError, InputError
from .control import ControlTokens, secret_mark
from .messages import Message, has_parts, plain_data, with_ending, with_parts_joined, with_texts
from .template import render

ROLES = frozenset(
    ["system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"]
)
"""A template may build a control token from one of these, as in `'<|' + role + '|>'`."""
FIELDS = frozenset(
    ["role", "content", "type", "text", "name", "tool_calls", "function", "arguments", "id"]
)
"""The keys that templates look up in a message."""


class ChatTemplate:
    def __init__(self, source: str, special: Mapping[str, str], control: ControlTokens) -> None:
        self._control = control
        self._source = control.mark(source)
        self._special = plain_data(special, control.mark)
        self._placeholder = secret_mark()

    def prompt(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        continue_final_message: bool,
        parse_special: bool,
    ) -> str:
        """`variables` holds all else that the template is given, `tools` too."""
        if any(map(has_parts, messages)) and not self._takes_parts(messages, variables):
            messages = list(map(with_parts_joined, messages))
        if continue_final_message:
            messages = [*messages[:-1], with_ending(messages[-1], self._placeholder + " ")]
        if parse_special:
            text = self._control.without_marks(
                self._render(*plain_data([messages, variables], self._control.mark))
            )
        else:
            text = self._render_as_text(messages, variables)
            if unmarked := self._control.unmarked(text):
                built = self._built_by_template(unmarked, messages, variables)
                text = self._control.mark_unmarked(text, built)
        return self._left_open(text) if continue_final_message else text

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            return render(self._source, [messages], self._special | variables)[0]
        except HdccError as error:
            raise InputError(self._control.without_marks(str(error))) from None

    def _render_as_text(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """The caller's control tokens are marked as typed, but for the tags of a reply."""
        as_typed = partial(self._control.mark, only=())
        as_reply = partial(self._control.mark, only=self._control.reply_tags)
        marked = plain_data(messages, as_typed)
        for own, message in zip(marked, messages, strict=True):
            if message["role"] == "assistant" and "content" in message:
                own["content"] = with_texts(message, as_reply)["content"]
        return self._render(marked, plain_data(variables, as_typed))

    def _built_by_template(
        self, unmarked: Counter[str], messages: list[Message], variables: dict[str, Any]
    ) -> set[str]:
        """Of tokens that were put together from pieces, those that owe nothing to the caller.

        They are the ones that still appear once no string of the caller's could be a piece of one.
        """
        signs = "".join(re.sub(r"[\w\s]", "", name) or name[0] for name in unmarked)
        names = "\0".join(unmarked).casefold()

        def harmless(text: str) -> str:
            if text.strip() and text.strip().casefold() in names and text not in FIELDS:
                return "~".join(f"~{text}~")
            return self._control.replace_outside(text, signs)

        probe = plain_data(messages, harmless)
        for own, message in zip(probe, messages, strict=True):
            own["role"] = message["role"] if message["role"] in ROLES else "user"
        values = {name: plain_data(value, harmless) for name, value in variables.items()}
        built = self._control.unmarked(self._render_as_text(probe, values))
        for name in built:
            if unmarked[name] > built[name]:
                raise InputError(
                    f"pieces of the conversation join into {name}, "
                    "which cannot be told from the chat template's own"
                )
        return set(built)

    def _takes_parts(self, messages: list[Message], variables: dict[str, Any]) -> bool:
        """Whether the template writes the text of every part, and not a list as it stands."""
        probe = [
            with_texts(m, lambda _: self._placeholder) if has_parts(m) else m for m in messages
        ]
        count = sum(len(message["content"]) for message in messages if has_parts(message))
        try:
            text = self._render(probe, variables)
        except InputError:
            return False
        quoted = re.search(f"""text['"]: ?['"]{self._placeholder}""", text)
        return text.count(self._placeholder) == count > 0 and not quoted

    def _left_open(self, text: str) -> str:
        """Cuts the text at the end of the last message, which is trimmed if the template trims."""
        start, found, rest = text.rpartition(self._placeholder)
        if not found:
            raise InputError("the model's chat template drops the message that is to be continued")
        start = start.replace(self._placeholder, "")
        return start if rest.startswith(" ") else start.rstrip()
