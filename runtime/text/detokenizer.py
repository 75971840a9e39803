"""The text of tokens as they come, in whole characters."""

from collections.abc import Callable, Sequence

from ..feeds import Tokens

REPLACEMENT = "\ufffd"
"""What a decoder gives for bytes that are not a whole character."""
MOST_PENDING = 16
"""Tokens that may wait for the end of a character. UTF-8 needs four at most."""


class Detokenizer:
    """A token's text can depend on the one before, so each is decoded behind the last piece."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], after: Sequence[int] | Tokens = ()
    ) -> None:
        self._decode = decode
        self._before = self._last_characters([int(token) for token in after[-MOST_PENDING:]])
        self._pending: list[int] = []
        self._holding = False
        """Whether `_before` ends inside a character that has not been given out yet."""

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        self._pending.append(token)
        piece, overdue = self._pending_text(), len(self._pending) > MOST_PENDING
        unfinished = piece.endswith(REPLACEMENT)
        if not piece and overdue:
            self._pending = []
        if not piece or (unfinished and not overdue):
            return ""
        self._before, self._pending, self._holding = self._pending, [], unfinished
        return piece.removesuffix(REPLACEMENT)

    def flush(self) -> str:
        """What is left at the end, with U+FFFD for an unfinished character."""
        if not (self._pending or self._holding):
            return ""
        piece = self._pending_text()
        self._before, self._pending, self._holding = self._before + self._pending, [], False
        return piece

    def _pending_text(self) -> str:
        start, whole = self._decode(self._before), self._decode(self._before + self._pending)
        start = start[:-1] if self._holding else start
        return whole[len(start) :] if whole.startswith(start) else self._decode(self._pending)

    def _last_characters(self, tokens: list[int]) -> list[int]:
        """The shortest end of `tokens` that has some text and does not begin inside a character."""
        for count in range(1, len(tokens)):
            if self._decode(tokens[-count:])[:1] not in ("", REPLACEMENT):
                return tokens[-count:]
        return tokens
