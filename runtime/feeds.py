"""What a model's engines are given: checked tokens, a place for logits, and how to sample."""

import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import HdccError, InputError

Tokens = NDArray[np.uint32]
Logits = NDArray[np.float32]

UNIT = 1 << 16
"""Of a temperature and of top-p, as the engines take them."""
MAX_TEMPERATURE = 1000


class Cache(Protocol):
    """One sequence's past, in one engine."""

    @property
    def position(self) -> int: ...
    def tokens(self) -> Tokens: ...
    def truncate(self, tokens: int) -> None: ...
    def mark(self) -> None: ...
    def copy(self) -> Self: ...
    def save(self) -> bytes: ...


class Feed(NamedTuple):
    cache: Any
    tokens: Tokens
    logits: Logits
    """A row for each of the last tokens whose logits are wanted."""


class Sampling(NamedTuple):
    temperature: int = 0
    top_k: int = 0
    top_p: int = 0
    seed: int = 0

    @classmethod
    def of(
        cls,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> Self:
        if not 0 <= temperature <= MAX_TEMPERATURE:
            raise HdccError(f"the temperature is 0 to {MAX_TEMPERATURE}, not {temperature}")
        if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 0):
            raise HdccError(f"top-k is a whole number of tokens, or 0 for all; not {top_k}")
        if top_p is not None and not 0 <= top_p <= 1:
            raise HdccError(f"top-p is 0 to 1, not {top_p}")
        if not (isinstance(seed, Integral) and 0 <= seed < 1 << 64):
            raise HdccError(f"the seed is a whole number from 0 to 2^64 - 1, not {seed}")
        share = 0 if top_p is None else max(round(top_p * UNIT), 1)
        most = min(int(top_k or 0), (1 << 32) - 1)
        return cls(
            max(round(temperature * UNIT), math.ceil(min(temperature, 1))), most, share, int(seed)
        )


def as_tokens(given: ArrayLike, vocabulary: int) -> Tokens:
    if isinstance(given, str | bytes):
        raise InputError("a model takes token ids, and not text: see model.encode()")
    try:
        ids = np.asarray(given)
    except ValueError:
        raise InputError("the sequences differ in length: see model.advance()") from None
    if ids.size and ids.dtype.kind not in "iu":
        raise InputError(f"token ids are integers from 0 to {vocabulary - 1}, not {ids.dtype}")
    if ids.size and not 0 <= ids.min() <= ids.max() < vocabulary:
        place = int(np.argmax((ids < 0) | (ids >= vocabulary)))
        raise InputError(
            f"token {place} has the id {ids.flat[place]}; "
            f"the vocabulary has ids 0 to {vocabulary - 1}"
        )
    return np.ascontiguousarray(ids, np.uint32)


def in_rounds(feeds: Sequence[Feed], most: int) -> Iterator[list[Feed]]:
    """The same work as calls of at most `most` tokens, between which Python can be interrupted."""
    pieces: list[Feed] = []
    room = most
    for cache, tokens, logits in feeds:
        while len(tokens) > room:
            rows = max(room - (len(tokens) - len(logits)), 0)
            yield [*pieces, Feed(cache, tokens[:room], logits[:rows])]
            pieces, tokens, logits, room = [], tokens[room:], logits[rows:], most
        pieces.append(Feed(cache, tokens, logits))
        room -= len(tokens)
    yield pieces
