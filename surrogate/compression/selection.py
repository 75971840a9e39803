"""Choosing windows, and their lengths, by the joint validation KL of quick fits.

A beam search adds one block at a time, as a window of its own or joined to its neighbours. Scoring
a set costs a pass through the model, so only the most promising are scored: a move is expected to
add what it last added, or else what its block costs alone.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise, product
from typing import Any, NamedTuple

from ...compiler import FloatProgram
from ...compiler.progress import track
from .. import sharding
from ..evaluation import Replacement, score
from ..fitting import Split, Store, replacement
from ..fitting.scanning import quick_fits
from ..fitting.store import CHECKPOINT, Activations
from ..hosts import Window
from .request import Amounts

Windows = tuple[Window, ...]

BEAM = 3
LARGEST_RANK = 512
STALL_COST = {"mlx": 0.05}
"""MLX stalls once a token for each run of meshes, so another run must save this share of KL."""


class _Move(NamedTuple):
    """One more block, and the windows beside it before and after."""

    block: int
    before: Windows
    after: Windows


class Selection:
    def __init__(
        self, store: Store, split: Split, amounts: Amounts, max_runs: int | None = None
    ) -> None:
        self._store, self._host, self._scored = store, store.host, split.scored
        self._train = split.train.first(amounts.scanned * split.validation.tokens.shape[1])
        self._validation = split.validation[: amounts.compared]
        self._tries, self._max_runs = amounts.sets, max_runs or store.host.depth
        texts = self._train.chunks, self._validation.tokens
        self._record = store.checkpoints("selection", texts, split.scored)
        self._earlier = dict(sharding.led(lambda: self._record.get(CHECKPOINT)))
        """The KL of each set that this run or an earlier one scored, by the set as a string."""
        self._kl: dict[Windows, float] = {(): 0.0}
        self._rises: dict[_Move, float] = {}
        self._beams: list[list[Windows]] = [[()]]
        self._quick_fit = cache(self._fit)

    def best(self, count: int) -> Windows:
        """The best set found that replaces `count` blocks."""
        while len(self._beams) <= count:
            self._grow()
        return self._beams[count][0]

    def kl(self, count: int) -> float:
        return self._kl[self.best(count)]

    def describe(self) -> dict[str, Any]:
        def entry(windows: Windows) -> dict[str, Any]:
            kl = self._kl[windows]
            return {"windows": list(map(list, windows)), "kl": kl if math.isfinite(kl) else None}

        sets = [entry(windows) for windows in sorted(self._kl, key=self._cost) if windows]
        alone = (one for one in sets if len(one["windows"]) == 1)
        return {
            "passages": {"train": len(self._train), "validation": len(self._validation)},
            "compared": len(sets),
            "windows": [{"blocks": one["windows"][0], "kl": one["kl"]} for one in alone],
            "steps": [{"replaced": n} | entry(b[0]) for n, b in enumerate(self._beams) if n],
            "sets": sets,
        }

    def _grow(self) -> None:
        options = [
            (grown, parent, move)
            for parent in self._beams[-1]
            for grown, move in _moves(parent, self._host.depth)
            if runs_in(grown) <= self._max_runs
        ]
        tried: dict[Windows, None] = {}
        # In two rounds, so that the second knows which neighbours got in each other's way.
        first_block = len(self._beams) == 1
        for most in [len(options)] if first_block else [self._tries // 2, self._tries]:
            for grown, _, _ in sorted(options, key=lambda option: self._expected(*option)):
                if len(tried) < most:
                    tried[grown] = None
            self._measure(tried)
            for grown, parent, move in options:
                if grown in tried and math.isfinite(self._kl[parent]):
                    self._rises[move] = self._kl[grown] - self._kl[parent]
        self._beams.append(sorted(tried, key=self._cost)[:BEAM])

    def _expected(self, grown: Windows, parent: Windows, move: _Move) -> float:
        alone = self._kl.get(((move.block, move.block),), 0.0)
        return (self._kl[parent] + self._rises.get(move, alone)) * self._stalls(grown)

    def _cost(self, windows: Windows) -> float:
        return self._kl[windows] * self._stalls(windows)

    def _stalls(self, windows: Windows) -> float:
        return 1 + STALL_COST.get(self._host.kind, 0) * runs_in(windows)

    def _measure(self, sets: Iterable[Windows]) -> None:
        if new := [windows for windows in sets if str(windows) not in self._earlier]:
            for window in track(sorted({w for windows in new for w in windows}), "Fitting windows"):
                self._quick_fit(window)
            rows = {str(windows): list(map(self._quick_fit, windows)) for windows in new}
            scores = score(self._host, self._validation, rows, self._scored).rows
            for windows in new:
                kl = float(scores[str(windows)].kl.mean(dtype=float))
                self._earlier[str(windows)] = kl if math.isfinite(kl) else math.inf
            sharding.led(self._keep)
        self._kl |= {windows: self._earlier[str(windows)] for windows in sets}

    def _fit(self, window: Window) -> Replacement:
        host = self._host
        edges = self._store.boundaries(self._train, range(host.depth + 1))
        train = Activations.between(edges, window)
        rank = min(max(1, host.width // 2), LARGEST_RANK)
        return replacement(host, FloatProgram(quick_fits(train, [rank])[f"rank-{rank}"]), window)

    def _keep(self) -> None:
        self._record[CHECKPOINT] = self._earlier


def blocks_in(windows: Iterable[Window]) -> int:
    return sum(last - first + 1 for first, last in windows)


def runs_in(windows: Windows) -> int:
    """Adjacent windows run as one chain."""
    return len(windows) - sum(a[1] + 1 == b[0] for a, b in pairwise(windows))


def _moves(windows: Windows, depth: int) -> Iterator[tuple[Windows, _Move]]:
    """Each set with one more block: by itself, or joined to the window on either side or both."""
    for block in range(depth):
        if any(first <= block <= last for first, last in windows):
            continue
        beside = tuple(w for w in windows if block in (w[0] - 1, w[1] + 1))
        for joins in product((True, False), repeat=len(beside)):
            taken = [w for w, joined in zip(beside, joins, strict=True) if joined]
            ends = [block, *(end for window in taken for end in window)]
            after = tuple(sorted({*beside} - {*taken} | {(min(ends), max(ends))}))
            yield tuple(sorted({*windows} - {*beside} | {*after})), _Move(block, beside, after)
