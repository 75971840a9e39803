"""Text that a compiled model writes, with its last hidden state and likeliest tokens throughout."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...compiler.writing import Rows
from ...runtime import Model
from ...runtime.feeds import Feed, Sampling
from ...runtime.model_stream import feed_streams

KEPT_TOKENS = 32
"""At the temperatures that a draft is fitted to, so many hold nearly all of the probability."""


class Transcript(NamedTuple):
    """Each array is [rows, positions, ...]. An opening that rows share is left out."""

    tokens: NDArray[np.int64]
    hidden: NDArray[np.float16]
    """After each token, at a root mean square of 1."""
    likeliest: NDArray[np.int32]
    """The candidates for the next token, best first."""
    gaps: NDArray[np.float16]
    """How far the logit of each is below the best."""

    @classmethod
    def blank(cls, rows: int, length: int, model: Model) -> Self:
        kept = rows, length, min(KEPT_TOKENS, model.vocabulary)
        return cls(
            np.zeros((rows, length), np.int64),
            np.zeros((rows, length, model.width), np.float16),
            np.zeros(kept, np.int32),
            np.zeros(kept, np.float16),
        )

    def rows(self, which: slice) -> Self:
        return type(self)(
            self.tokens[which], self.hidden[which], self.likeliest[which], self.gaps[which]
        )

    def note(self, position: int, hidden: NDArray[np.float32], logits: NDArray[np.float32]) -> None:
        sizes = np.sqrt(np.mean(np.square(hidden, dtype=float), axis=1, keepdims=True))
        self.hidden[:, position] = hidden / (sizes + 1e-30)
        count = self.likeliest.shape[2]
        for row, own in enumerate(logits):
            best = np.argpartition(own, -count)[-count:]
            self.likeliest[row, position] = best = best[np.argsort(-own[best])]
            self.gaps[row, position] = np.minimum(own[best[0]] - own[best], 1000)


class RecordingSampler:
    """A `Sampler` that fills a transcript, for rows that all begin with `opening`."""

    def __init__(
        self,
        model: Model,
        opening: Sequence[int],
        transcript: Transcript,
        sampling: Callable[[int], Sampling],
    ) -> None:
        """`sampling` gives the settings for a row's next token."""
        self._model, self._transcript, self._sampling = model, transcript, sampling
        first, count = model.stream(), len(transcript.tokens)
        if opening:
            first(opening, last=True)
        self._start, self._streams = len(opening), [first.copy() for _ in range(count)]
        self._logits = np.empty((count, 1, model.vocabulary), np.float32)
        self._hidden = np.empty((count, 1, model.width), np.float32)

    def __call__(self, rows: Rows, position: int, due: list[int]) -> list[int]:
        if (at := position - 1 - self._start) < 0:
            return []
        tokens = np.array([row[position - 1] for row in rows], np.uint32)
        self._transcript.tokens[:, at] = tokens
        caches = (stream.cache for stream in self._streams)
        feeds = map(Feed, caches, tokens[:, None], self._logits, self._hidden)
        feed_streams(self._model, self._streams, list(feeds))
        self._transcript.note(at, self._hidden[:, 0], self._logits[:, 0])
        sample = self._model.engine.sample
        return [sample(self._logits[n, 0], self._sampling(n), position) for n in due]
