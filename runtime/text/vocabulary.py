"""From text to tokens and back, with what a model's file holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from ..errors import ArtifactError, HdccError, InputError
from ..format.tokens import blaming_the_tokenizer
from .template import render

Messages = Sequence[Mapping[str, Any]]
LONGEST_CHARACTER = 4
"""In tokens: UTF-8 has at most so many bytes for one."""


class Text:
    def __init__(
        self, read_tokenizer: Callable[[], Tokenizer] | None, record: Mapping[str, Any]
    ) -> None:
        self._read_tokenizer = read_tokenizer
        self.template: str | None = record.get("chat_template")
        self.stop_tokens: list[int] = record.get("stop_tokens", [])
        self._special: dict[str, str] = record.get("special_tokens", {})
        kinds = (self.template, str | None), (self.stop_tokens, list), (self._special, dict)
        if not all(isinstance(*pair) for pair in kinds) or {*map(type, self.stop_tokens)} - {int}:
            raise ArtifactError("malformed: the record's chat template or special tokens")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._read_tokenizer is None:
            raise HdccError("this model was compiled with no tokenizer, so it takes only token ids")
        tokenizer = self._read_tokenizer()
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def encode(self, text: str, with_start: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"the text must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode, at character {error.start}") from None
        tokenizer = self.tokenizer
        with blaming_the_tokenizer("encode this text"):
            return list(tokenizer.encode(text, add_special_tokens=with_start).ids)

    def encode_chats(self, chats: Sequence[Messages]) -> list[list[int]]:
        """The template writes every special token itself, so the tokenizer adds none."""
        return [
            self.encode(text, False) for text in render(self.need_template(), chats, self._special)
        ]

    def need_template(self) -> str:
        if self.template is None:
            raise HdccError("this model has no chat template: use an instruction model for a chat")
        return self.template

    def is_opened(self, text: str) -> bool:
        """Whether the text spells out the token that begins a text."""
        return bool(start := self._special.get("bos_token")) and text.startswith(str(start))

    def decode(self, tokens: Sequence[int]) -> str:
        tokenizer = self.tokenizer
        with blaming_the_tokenizer("decode these tokens"):
            return str(tokenizer.decode(tokens, skip_special_tokens=False))

    def pieces(
        self, tokens: Iterable[int], after: Sequence[int] = (), seen: Callable[[int], object] = int
    ) -> Iterator[str]:
        """The text of `tokens` as they come, in whole characters, as it reads following `after`.

        A token's text can depend on the one before, so each is decoded behind the last piece.
        `seen` is called with each token.
        """
        before, pending, held = list(after), [], 0
        for token in tokens:
            seen(token)
            pending.append(token)
            piece = self._behind(before, pending, held)
            unfinished = piece.endswith("\ufffd")
            if piece and (not unfinished or len(pending) > 4 * LONGEST_CHARACTER):
                yield piece.removesuffix("\ufffd")
                before, pending, held = pending, [], int(unfinished)
        if pending or held:
            yield self._behind(before, pending, held)

    def _behind(self, before: list[int], tokens: list[int], held: int) -> str:
        """The last `held` characters of `before` were unfinished, and have not been given."""
        start, whole = self.decode(before), self.decode(before + tokens)
        start = start[: len(start) - held]
        return whole[len(start) :] if whole.startswith(start) else self.decode(tokens)
