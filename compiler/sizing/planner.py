"""Spends the bytes: each row's bits, by what its error costs in output KL.

At a price of a byte in KL, each matrix takes the bits with the least cost and price together. A
higher price gives a smaller model, and no other plan of that size is predicted to do better.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ..model.building import Map
from ..model.native import SLICE_ROWS
from ..precision.rotation import Singles
from .overheads import Overheads

Bits = NDArray[np.int64]

BITS = np.arange(2, 9)
DISTORTIONS = np.array([0.17, 0.042, 0.0112, 0.0032, 0.00087, 0.00023, 0.00006])
"""For each of `BITS`, the variance that rounding adds to a row of Gaussian weights, over theirs."""
ROWS_TOGETHER, TOKENS_TOGETHER = 64, 256
SLOWING = 0.005
"""A matrix runs slower in pieces, so a further one must gain as much as this share of its bytes."""
PRICES, HALVINGS = (-40.0, 10.0), 20
"""The search for a price is between these powers of ten."""


@dataclass(frozen=True)
class Plan:
    bits: Mapping[Map, Bits]
    """Of each row."""
    size: int
    """The file will be no larger."""
    kl: float
    """As the survey predicts it, from the weights alone."""


def slices_of(bits: Bits) -> list[slice]:
    """Of the vocabulary. Each is a stage, with one number of bits."""
    edges = [0, *(np.flatnonzero(np.diff(bits)) + 1).tolist(), len(bits)]
    return [
        slice(at, min(at + SLICE_ROWS, stop))
        for start, stop in pairwise(edges)
        for at in range(start, stop, SLICE_ROWS)
    ]


class Planner:
    def __init__(self, costs: Mapping[Map, Singles], overheads: Overheads) -> None:
        """`costs` are those of the survey."""
        self._overheads = overheads
        self._matrices = [_Matrix(which, own, overheads) for which, own in costs.items()]

    def within(self, size: int) -> Plan:
        """The best plan of at most `size` bytes, or the smallest if there is none."""
        return self._where(lambda plan: plan.size <= size)[1]

    def reaching(self, kl: float) -> Plan:
        """The smallest plan with at most this predicted KL, or the largest if there is none."""
        return self._where(lambda plan: plan.kl > kl)[0]

    def _where(self, holds: Callable[[Plan], bool]) -> tuple[Plan, Plan]:
        """The plans on each side of the price from which something holds."""
        low, high = PRICES
        below, above = self._at(0), self._at(math.inf)
        if holds(below):
            return below, below
        for _ in range(HALVINGS):
            if holds(plan := self._at(10 ** (middle := (low + high) / 2))):
                high, above = middle, plan
            else:
                low, below = middle, plan
        return below, above

    def _at(self, price: float) -> Plan:
        bits = {matrix.which: matrix.bits_at(price) for matrix in self._matrices}
        kl = sum(float(m.costs @ DISTORTIONS[bits[m.which] - BITS[0]]) for m in self._matrices)
        size = self._overheads.fixed + sum(m.bytes_with(bits[m.which]) for m in self._matrices)
        return Plan(bits, size, kl)


class _Matrix:
    """Its rows go in runs: those of the vocabulary in their order, and others by their costs."""

    def __init__(self, which: Map, costs: Singles, overheads: Overheads) -> None:
        self.which, self.costs, self._overheads = which, costs.astype(np.float64), overheads
        self._plane = overheads.shapes[which][1] // 8
        if which.block is None:
            places, self._cut = np.arange(len(costs)) // TOKENS_TOGETHER, 2.0 * overheads.slice
        else:
            places = np.argsort(np.argsort(-costs, kind="stable")) // ROWS_TOGETHER
            self._cut = overheads.of_pieces(which, 2) + SLOWING * 4 * self._plane * len(costs)
        self._runs = places
        self._kl = np.outer(np.bincount(places, self.costs), DISTORTIONS)
        self._bytes = np.outer(np.bincount(places) * self._plane, BITS)

    def bits_at(self, price: float) -> Bits:
        """The cheapest path through the runs, on which each change of bits has a price too."""
        if price in (0, math.inf):
            return np.full(len(self._runs), BITS[0 if price else -1])
        totals, cut = self._kl + price * self._bytes, price * self._cut
        for before, own in pairwise(totals):
            own += np.minimum(before, before.min() + cut)
        path = [int(totals[-1].argmin())]
        for own in totals[-2::-1]:
            path.append(path[-1] if own[path[-1]] <= own.min() + cut else int(own.argmin()))
        return BITS[path[::-1]][self._runs]

    def bytes_with(self, bits: Bits) -> int:
        planes = int(bits.sum()) * self._plane
        if self.which.block is None:
            return planes + len(slices_of(bits)) * self._overheads.slice
        return planes + self._overheads.of_pieces(self.which, len(np.unique(bits)))
