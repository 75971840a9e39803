"""From text and chats to a model's tokens, through a host's tokenizer or a checkpoint's own.

A special token that is typed in a text or a message stays text. Only a template makes one.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError

from ...compiler.model.packing import Packer
from ...runtime.errors import HdccError
from ...runtime.text.vocabulary import Text

Messages = Sequence[dict[str, Any]]


class ChatRefused(HdccError):
    """The model's template does not take this chat."""


class ModelTokenizer:
    """All that drawing passages needs of a model. `tokenizer` is a transformers tokenizer."""

    def __init__(
        self,
        tokenizer: Any,
        name: str,
        vocabulary: int,
        context: int | None,
        stop_tokens: Collection[int],
    ) -> None:
        self.tokenizer, self.name, self.vocabulary = tokenizer, name, vocabulary
        self.context, self.stop_tokens = context, stop_tokens

    @property
    def template(self) -> Any:
        """The chat template, or None."""
        return getattr(self.tokenizer, "chat_template", None)

    @cached_property
    def start_tokens(self) -> list[int]:
        """The tokens that the tokenizer puts before every text: none, a BOS, or several."""
        bare, whole = self._ids("a", with_start=False), self._ids("a", with_start=True)
        starts = (at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
        return whole[: next(starts, 0)]

    def encode(self, text: str) -> list[int]:
        """The tokens of a text, without the start tokens."""
        if self._text:
            return self.checked(self._text.control.encode(text))
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.checked(self.tokenizer.encode(text, **options))

    def encode_chat(self, messages: Messages, reply: bool = False) -> list[int]:
        """The tokens of a chat. `reply` adds those that begin the model's turn."""
        with self._refusing_chat():
            if self._text:
                tokens = self._text.encode_chat(messages, add_generation_prompt=reply)
            elif typed := [t for t in self.tokenizer.all_special_tokens if t in str(messages)]:
                raise ValueError(f"its tokenizer cannot keep the {typed[0]} in it as text")
            else:
                tokens = self._ids(self.render_chat(messages, reply), with_start=False)
            if not tokens:
                raise ValueError("it gives no text")
        return self.checked(tokens)

    def render_chat(self, messages: Messages, reply: bool = False) -> str:
        """The text of a chat that hdcc itself makes up, for `encode_rendered`."""
        with self._refusing_chat():
            render = partial(self.tokenizer.apply_chat_template, tokenize=False)
            return str(render(list(messages), add_generation_prompt=reply))

    def encode_rendered(self, text: str) -> list[int]:
        """Here special tokens are special, so the text must never be a user's."""
        return self.checked(self._ids(text, with_start=False))

    def checked(self, tokens: list[int]) -> list[int]:
        """Refuses a token that the model has no embedding for."""
        if (token := max(tokens, default=0)) >= self.vocabulary:
            raise HdccError(
                f"the tokenizer of {self.name} turns {self.tokenizer.decode([token])!r} into token "
                f"{token:,}, but the model has only {self.vocabulary:,} tokens"
            )
        return tokens

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "context": self.context, "opening": self.start_tokens}

    @cached_property
    def _text(self) -> Text | None:
        """The runtime's encoder for this tokenizer. One that is written in Python has none."""
        if (backend := getattr(self.tokenizer, "backend_tokenizer", None)) is None:
            return None
        special = self.tokenizer.special_tokens_map
        record = {
            "chat_template": self.tokenizer.get_chat_template() if self.template else None,
            "special_tokens": {name: t for name, t in special.items() if isinstance(t, str)},
            "stop_tokens": list(self.stop_tokens),
            "split_special_tokens": bool(self.tokenizer.split_special_tokens),
        }
        return Text(partial(deepcopy, backend), record)

    def _ids(self, text: str, with_start: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=with_start, verbose=False))

    @contextmanager
    def _refusing_chat(self) -> Iterator[None]:
        try:
            yield
        except ChatRefused:
            raise
        except (TemplateError, TypeError, ValueError, HdccError) as error:
            cause = str(error).removeprefix("the model's chat template failed: ")
            raise ChatRefused(f"the chat template of {self.name} refuses a chat: {cause}") from None


class CheckpointTokenizer(ModelTokenizer):
    """A tokenizer that needs no host, and gives the tokens that the compiled model will."""

    _text: Text

    def __init__(self, packer: Packer) -> None:
        shape, name = packer.native.architecture, packer.about["model"]
        if (text := packer.text) is None:
            raise HdccError(f"{name} has no tokenizer, so it cannot read text")
        super().__init__(text.tokenizer, name, shape.vocabulary, shape.context, text.stop_tokens)
        self._text = text

    @property
    def template(self) -> str | None:
        return self._text.template

    def _ids(self, text: str, with_start: bool) -> list[int]:
        return self._text.encode(text, with_start)
