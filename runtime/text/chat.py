"""A conversation with a whole model, which keeps its stream from turn to turn."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import InputError
from ..generation import Request
from ..generation.alone import check_not_cut, run_alone
from ..generation.tools import Content, ReplyParser
from ..generation.tools.formats import call_format
from ..generation.tools.reply import ReplyShape
from ..model import Model


class Chat:
    def __init__(
        self,
        model: Model,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """`tools` and `variables` go to the chat template, and `options` are `Model.generate`'s.

        A sampling setting that is not given, or is None, is the one that the model's author chose.
        """
        model.text.need_template()
        given = {name: value for name, value in options.items() if value is not None}
        self._options = {**model.text.sampling, **given, "starts_text": True}
        Request.of(model, [0], **self._options)  # A bad option is refused before any message.
        self._template_options = {**(variables or {}), "tools": tools}
        self.model, self.stream = model, model.stream()
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def reply(self, message: str, most: int | None = None) -> Iterator[str]:
        """The reply's text, as it is written, of at most `most` tokens.

        The turn joins `messages` with whatever was written, even if it is cut short. If the context
        fills up, that is an error.
        """
        if not message or message.isspace():
            raise InputError("the message is empty")
        model, turn = self.model, {"role": "user", "content": message}
        prompt = model.encode_chat([*self.messages, turn], **self._template_options)
        count = most if most is not None and len(prompt) + most <= model.context else None
        request = Request.of(model, prompt, count, **self._options)
        generation, steps = run_alone(model, request, self.stream)
        answer = {"role": "assistant", "content": ""}
        self.messages += [turn, answer]
        # A template of messages on channels takes back only the answer.
        form = call_format(model.text.need_template())
        parser = ReplyParser(ReplyShape(form))
        for step in steps:
            for event in parser.push(step.text) if form.answer else [Content(step.text)]:
                answer["content"] += event.text if isinstance(event, Content) else ""
            if step.text:
                yield step.text
        if count is None:
            check_not_cut(generation)
