"""What a model's engines are given: checked tokens, a place for logits, and how to sample."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import HdccError, InputError

Tokens = NDArray[np.uint32]
Logits = NDArray[np.float32]
Hidden = NDArray[np.float32]
Mask = NDArray[np.int32] | NDArray[np.uint32]
"""Bit t % 32 of word t // 32 is set if token t is allowed."""
LogProbabilities = tuple[int, list[tuple[int, int]]]
"""One token's, then the likeliest tokens with theirs: natural logarithms in units of 2^-24."""

UNIT = 1 << 16
"""The engines take each real setting of sampling as a whole number of 1 / UNIT."""
MAX_SETTING = 1000
"""The largest temperature, penalty or logit bias."""
MASKING_BIAS = -(1 << 31)
"""Stands for a logit bias of minus infinity."""


class Cache(Protocol):
    """One sequence's past, in one engine."""

    @property
    def position(self) -> int: ...
    @property
    def settled(self) -> int:
        """The tokens that need no reading again: all, unless a carried state has gone back."""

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
    hidden: Hidden | None = None
    """If given, a row for each of the same tokens: the last hidden state, which the head reads."""

    def split(self, count: int) -> tuple["Feed", "Feed"]:
        """The first `count` tokens, and the others, each with its rows."""
        cache, tokens, logits, hidden = self
        rows = max(count - (len(tokens) - len(logits)), 0)
        first, second = (None, None) if hidden is None else (hidden[:rows], hidden[rows:])
        return (
            Feed(cache, tokens[:count], logits[:rows], first),
            Feed(cache, tokens[count:], logits[rows:], second),
        )


class Sampling(NamedTuple):
    """The integers of docs/spec/sampling.md. Make one from real numbers with `of`."""

    temperature: int = 0
    top_k: int = 0
    top_p: int = 0
    seed: int = 0
    min_p: int = 0
    repetition_penalty: int = UNIT
    presence_penalty: int = 0
    frequency_penalty: int = 0
    logit_bias: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(
        cls,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
    ) -> Self:
        if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 0):
            raise HdccError(f"top-k is a whole number of tokens, or 0 for all; not {top_k!r}")
        if not (isinstance(seed, Integral) and 0 <= seed < 1 << 64):
            raise HdccError(f"the seed is a whole number from 0 to 2^64 - 1, not {seed!r}")
        if repetition_penalty == 0:
            raise HdccError("the repetition penalty is a factor above 0, and 1 for none")
        return cls(
            max(_in_units("the temperature", temperature), int(temperature > 0)),
            min(int(top_k or 0), (1 << 32) - 1),
            0 if top_p is None else max(_in_units("top-p", top_p, most=1), 1),
            int(seed),
            0 if min_p is None else _in_units("min-p", min_p, most=1),
            max(_in_units("the repetition penalty", repetition_penalty), 1),
            _in_units("the presence penalty", presence_penalty, -MAX_SETTING),
            _in_units("the frequency penalty", frequency_penalty, -MAX_SETTING),
            _biases({} if logit_bias is None else logit_bias),
        )

    @property
    def penalises(self) -> bool:
        """Whether the history matters."""
        repeats = self.repetition_penalty not in (0, UNIT)
        return repeats or bool(self.presence_penalty or self.frequency_penalty)


def _in_units(name: str, value: float, least: int = 0, most: int = MAX_SETTING) -> int:
    if not (isinstance(value, Real) and least <= value <= most):
        raise HdccError(f"{name} is {least} to {most}, not {value!r}")
    return round(float(value) * UNIT)


def _biases(given: Mapping[int, float]) -> tuple[tuple[int, int], ...]:
    if not isinstance(given, Mapping):
        raise HdccError(f"logit bias maps token ids to numbers, and is no {type(given).__name__}")
    pairs: list[tuple[int, int]] = []
    for token, bias in given.items():
        if not (isinstance(token, Integral) and 0 <= token < 1 << 32):
            raise HdccError(f"logit bias is for token ids, not {token!r}")
        name = f"the bias of token {token}"
        units = MASKING_BIAS if bias == -math.inf else _in_units(name, bias, -MAX_SETTING)
        pairs.append((int(token), units))
    return tuple(sorted(pairs))


def as_mask(given: Mask, vocabulary: int) -> NDArray[np.uint32]:
    words = -(-vocabulary // 32)
    if given.dtype not in (np.int32, np.uint32) or given.ndim != 1 or len(given) < words:
        raise InputError(
            f"a mask is a row of at least {words} 32-bit words, "
            f"not {given.dtype} of shape {list(given.shape)}"
        )
    return np.ascontiguousarray(given).view(np.uint32)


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
    for feed in feeds:
        while len(feed.tokens) > room:
            first, feed = feed.split(room)
            yield [*pieces, first]
            pieces, room = [], most
        pieces.append(feed)
        room -= len(feed.tokens)
    yield pieces
