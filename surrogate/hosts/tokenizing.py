"""From text and chats to a model's tokens, through a host's tokenizer or a checkpoint's own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from ...compiler.model.packing import Packer
from ...runtime.errors import HdccError
from ...runtime.text.template import render

Messages = Sequence[dict[str, Any]]


class ChatRefused(HdccError):
    """The model's template does not take this chat."""


class ModelTokenizer(ABC):
    """All that drawing passages needs of a model."""

    name: str
    context: int | None
    vocabulary: int
    tokenizer: Any

    @cached_property
    def start_tokens(self) -> list[int]:
        """The tokens that the tokenizer puts before every text: none, a BOS, or several."""
        bare, whole = self._ids("a", with_start=False), self._ids("a", with_start=True)
        starts = (at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
        return whole[: next(starts, 0)]

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, with none of the opening tokens even if the text spells one."""
        starts = self._special_starts
        return [token for token in self.tokenize(text) if token not in starts]

    def tokenize(self, text: str) -> list[int]:
        """Just the tokens that `text` spells. One that the model cannot embed is refused."""
        tokens = self._ids(text, with_start=False)
        if (token := max(tokens, default=0)) >= self.vocabulary:
            raise HdccError(
                f"the tokenizer of {self.name} turns {self.tokenizer.decode([token])!r} into token "
                f"{token:,}, but the model has only {self.vocabulary:,} tokens"
            )
        return tokens

    def chat_text(self, messages: Messages, reply: bool = False) -> str:
        """A chat as the model's template spells it. `reply` adds what opens the model's turn."""
        try:
            text = self._rendered(messages, reply)
        except (TemplateError, TypeError, ValueError, HdccError) as error:
            raise ChatRefused(f"the chat template of {self.name} refuses a chat: {error}") from None
        if not text:
            raise ChatRefused(f"the chat template of {self.name} turns a chat into no text")
        return text

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "context": self.context, "opening": self.start_tokens}

    @cached_property
    def _special_starts(self) -> set[int]:
        return set(self.start_tokens) & self._special_ids()

    @property
    @abstractmethod
    def template(self) -> Any:
        """The chat template, or None."""

    @abstractmethod
    def _ids(self, text: str, with_start: bool) -> list[int]: ...

    @abstractmethod
    def _special_ids(self) -> set[int]: ...

    @abstractmethod
    def _rendered(self, messages: Messages, reply: bool) -> str: ...


class CheckpointTokenizer(ModelTokenizer):
    """It needs no host, and spells as the compiled model will."""

    def __init__(self, packer: Packer) -> None:
        shape, self.name = packer.native.architecture, packer.about["model"]
        if packer.text is None:
            raise HdccError(f"{self.name} has no tokenizer, so it cannot read text")
        self.context, self.vocabulary = shape.context, shape.vocabulary
        self._text = packer.text
        self.tokenizer, self._special = self._text.tokenizer, packer.about["special_tokens"]

    @property
    def template(self) -> str | None:
        return self._text.template

    def _ids(self, text: str, with_start: bool) -> list[int]:
        return self._text.encode(text, with_start)

    def _special_ids(self) -> set[int]:
        return set(map(self.tokenizer.token_to_id, self._special.values()))

    def _rendered(self, messages: Messages, reply: bool) -> str:
        return render(self._text.need_template(), [messages], self._special, reply)[0]
