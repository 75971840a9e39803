"""Training passages of several lengths, in an order in which the first few are a fair sample."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ..hosts.arrays import Tokens
from ..text.passages import Passages

Item = TypeVar("Item")
Numbers = NDArray[np.int64]
"""The numbers of some passages, which are counted from 0 through all the chunks."""

CHUNK_TOKENS = 1024


@dataclass(frozen=True, eq=False)
class Mix:
    chunks: list[Tokens]
    """Each chunk holds passages of one length, [passages, tokens], that run together."""
    articles: list[str]
    """The hashes of the articles drawn from: the manifest."""
    too_short: int
    """How many articles were passed over because they do not fill a passage."""

    @classmethod
    def of(cls, passages: "Passages | Mix") -> "Mix":
        if isinstance(passages, Mix):
            return passages
        return cls.dealt([passages.tokens], passages.articles, passages.too_short)

    @classmethod
    def dealt(
        cls, parts: Iterable[Tokens], articles: Sequence[str] = (), too_short: int = 0
    ) -> "Mix":
        """Each part is passages of one length."""
        chunks = _interleaved([_slices(part, CHUNK_TOKENS // part.shape[1]) for part in parts])
        return cls(chunks, list(articles), too_short)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def size(self) -> int:
        """The number of tokens in all the passages."""
        return int(self.lengths.sum())

    @cached_property
    def lengths(self) -> Numbers:
        return np.array([len(row) for chunk in self.chunks for row in chunk], np.int64)

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        """Each passage's chunk, and its row there."""
        return [(n, row) for n, chunk in enumerate(self.chunks) for row in range(len(chunk))]

    def counts(self, vocabulary: int) -> Numbers:
        """How often each token occurs."""
        tokens = np.concatenate([chunk.ravel() for chunk in self.chunks])
        return np.bincount(tokens, minlength=vocabulary)

    def rows(self, passages: Iterable[int]) -> Tokens:
        """The tokens of passages of one length."""
        return np.stack([self.chunks[n][row] for n, row in map(self.places.__getitem__, passages)])

    def first(self, tokens: int) -> "Mix":
        """The fewest chunks that have so many tokens, or all, with the manifest of the whole."""
        count = np.searchsorted(np.cumsum([chunk.size for chunk in self.chunks]), tokens) + 1
        return replace(self, chunks=self.chunks[:count])

    def batches(self, tokens: int, seed: list[int] | None) -> list[Numbers]:
        """Every passage once: shuffled, or in order if there is no seed.

        A batch has passages of one length, as many as `tokens` allows and at least one.
        """
        order = np.arange(len(self))
        if seed is not None:
            order = np.random.default_rng(seed).permutation(order)
        lengths = self.lengths[order]
        return _interleaved([_slices(order[lengths == n], tokens // n) for n in np.unique(lengths)])

    def stretches(self, tokens: int) -> tuple[Numbers, Numbers]:
        """The passage and the start of each stretch of `tokens`, which together cover the text."""
        pairs = [
            (passage, min(start, length - tokens))
            for passage, length in enumerate(self.lengths.tolist())
            for start in range(0, length, tokens)
        ]
        passages, starts = np.array(pairs).T
        return passages, starts


def _slices(rows: Numbers, most: int) -> list[Numbers]:
    return [rows[start : start + max(most, 1)] for start in range(0, len(rows), max(most, 1))]


def _interleaved(lists: Sequence[Sequence[Item]]) -> list[Item]:
    """Each list keeps its order, and is spread evenly through the result."""
    placed = [((n + 0.5) / len(items), item) for items in lists for n, item in enumerate(items)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]
