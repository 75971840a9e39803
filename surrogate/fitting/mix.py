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
"""Of passages, which are numbered from 0 through all the sheets."""

SHEET_TOKENS = 1024


@dataclass(frozen=True, eq=False)
class Mix:
    sheets: list[Tokens]
    """Each is passages of one length, [passages, tokens], that go through the model together."""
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
        sheets = _interleaved([_chunks(part, SHEET_TOKENS // part.shape[1]) for part in parts])
        return cls(sheets, list(articles), too_short)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def size(self) -> int:
        """In tokens."""
        return int(self.lengths.sum())

    @cached_property
    def lengths(self) -> Numbers:
        return np.array([len(row) for sheet in self.sheets for row in sheet], np.int64)

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        """Each passage's sheet, and its row there."""
        return [(n, row) for n, sheet in enumerate(self.sheets) for row in range(len(sheet))]

    def counts(self, vocabulary: int) -> Numbers:
        """How often each token occurs."""
        tokens = np.concatenate([sheet.ravel() for sheet in self.sheets])
        return np.bincount(tokens, minlength=vocabulary)

    def rows(self, passages: Iterable[int]) -> Tokens:
        """The tokens of passages of one length."""
        return np.stack([self.sheets[n][row] for n, row in map(self.places.__getitem__, passages)])

    def first(self, tokens: int) -> "Mix":
        """The fewest sheets that have so many tokens, or all, with the manifest of the whole."""
        count = np.searchsorted(np.cumsum([sheet.size for sheet in self.sheets]), tokens) + 1
        return replace(self, sheets=self.sheets[:count])

    def batches(self, tokens: int, seed: list[int] | None) -> list[Numbers]:
        """Every passage once: shuffled, or in order if there is no seed.

        A batch has passages of one length, as many as `tokens` allows and at least one.
        """
        order = np.arange(len(self))
        if seed is not None:
            order = np.random.default_rng(seed).permutation(order)
        lengths = self.lengths[order]
        return _interleaved([_chunks(order[lengths == n], tokens // n) for n in np.unique(lengths)])

    def stretches(self, tokens: int) -> tuple[Numbers, Numbers]:
        """The passage and the start of each stretch of `tokens`, which together cover the text."""
        pairs = [
            (passage, min(start, length - tokens))
            for passage, length in enumerate(self.lengths.tolist())
            for start in range(0, length, tokens)
        ]
        passages, starts = np.array(pairs).T
        return passages, starts


def _chunks(rows: Numbers, most: int) -> list[Numbers]:
    return [rows[start : start + max(most, 1)] for start in range(0, len(rows), max(most, 1))]


def _interleaved(lists: Sequence[Sequence[Item]]) -> list[Item]:
    """Each list keeps its order, and is spread evenly through the result."""
    placed = [((n + 0.5) / len(items), item) for items in lists for n, item in enumerate(items)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]
