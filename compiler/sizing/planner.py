"""Spends the bytes: on each row's bits and on meshes, by what their errors cost in output KL.

At a price of a byte in KL, each matrix takes the bits with the least cost and price together, and
a mesh takes the place of matrices if it comes to less than they do. A higher price gives a smaller
model, and no other plan of that size is predicted to do better.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..graph.ops import Singles
from ..model.plan import Map, slices_of
from ..quantise.codebook import TRELLIS, Bits
from .meshes import PlannedMesh
from .overheads import Overheads

BITS = np.array([*TRELLIS.codes, 7, 8], np.float64)
DISTORTIONS = np.array([*(code.distortion for code in TRELLIS.codes.values()), 0.00023, 0.00006])
"""For each of `BITS`, the variance that rounding adds to a row of Gaussian weights, over theirs."""
ROWS_TOGETHER, TOKENS_TOGETHER = 64, 256
SLOWING = 0.005
"""A matrix runs slower in pieces, so a further one must gain as much as this share of its bytes."""
MOST_PIECES = 7
"""The fast engine gathers the rows of so many pieces at full speed."""
PRICES, HALVINGS = (-40.0, 10.0), 20
"""The search for a price is between these powers of ten."""


@dataclass(frozen=True)
class Allocation:
    bits: Mapping[Map, Bits]
    """The bits of each row of each matrix."""
    widths: Mapping[Map, int]
    size: int
    """The file will be no larger."""
    kl: float
    """The KL that the sensitivities predict, from the weights alone."""
    price: float
    meshes: Sequence[PlannedMesh] = ()


class MeshCandidate(NamedTuple):
    """A mesh that a plan may have."""

    mesh: PlannedMesh
    kl: float
    """The KL that it adds, before it is quantised."""
    costs: Mapping[Map, Singles]
    """The sensitivities of its own matrices' rows."""
    overheads: Overheads


class Planner:
    def __init__(
        self,
        costs: Mapping[Map, Singles],
        overheads: Overheads,
        candidates: Sequence[MeshCandidate] = (),
    ) -> None:
        """`costs` are the sensitivities of each matrix's rows."""
        self._costs, self.overheads = costs, overheads
        self._matrices = [_Matrix(which, own, overheads) for which, own in costs.items()]
        self._candidates = {candidate.mesh: candidate for candidate in candidates}
        self._mesh_matrices = {
            mesh: [_Matrix(which, own, its_overheads) for which, own in its_costs.items()]
            for mesh, _, its_costs, its_overheads in candidates
        }

    def with_candidates(self, candidates: Sequence[MeshCandidate]) -> "Planner":
        return Planner(self._costs, self.overheads, candidates)

    def within(self, size: int) -> Allocation:
        """The best plan of at most `size` bytes, or the smallest if there is none."""

        def fits(plan: Allocation) -> bool:
            return plan.size <= size

        # A mesh is a large step. With the meshes of either side, bits take up what is left.
        sets = [side.meshes for side in self._where(fits)] if self._candidates else [()]
        plans = [self._filled(*self._where(fits, own), size) for own in dict.fromkeys(sets)]
        return min(filter(fits, plans), key=lambda plan: plan.kl, default=plans[-1])

    def reaching(self, kl: float) -> Allocation:
        """The smallest plan with at most this predicted KL, or the largest if there is none."""
        return self._where(lambda plan: plan.kl > kl)[0]

    def worth(self, price: float) -> dict[Map, float]:
        """Each matrix's KL, plus the price of its bytes."""
        return {m.which: m.worth(m.bits_at(price), price) for m in self._matrices}

    def _where(
        self, holds: Callable[[Allocation], bool], meshes: Sequence[PlannedMesh] | None = None
    ) -> tuple[Allocation, Allocation]:
        """Bisect for the price from which `holds` is true. Gives the plan on each side of it."""
        low, high = PRICES
        below, above = self._at(0, meshes or ()), self._at(10**high, meshes)
        if holds(below):
            return below, below
        for _ in range(HALVINGS):
            if holds(plan := self._at(10 ** (middle := (low + high) / 2), meshes)):
                high, above = middle, plan
            else:
                low, below = middle, plan
        return below, above

    def _at(self, price: float, meshes: Sequence[PlannedMesh] | None) -> Allocation:
        """The best plan at a price: with these meshes, or with the best if they are None."""
        if meshes is None:
            meshes = self._meshes_at(price) if self._candidates else ()
        return self._plan({m.which: m.bits_at(price) for m in self._with(meshes)}, price, meshes)

    def _with(self, meshes: Sequence[PlannedMesh]) -> list["_Matrix"]:
        replaced = {which for mesh in meshes for which in mesh.replaced}
        kept = [matrix for matrix in self._matrices if matrix.which not in replaced]
        return kept + [matrix for mesh in meshes for matrix in self._mesh_matrices[mesh]]

    def _plan(
        self, bits: Mapping[Map, Bits], price: float, meshes: Sequence[PlannedMesh]
    ) -> Allocation:
        matrices, candidates = self._with(meshes), [self._candidates[mesh] for mesh in meshes]
        kl = sum(m.kl_with(bits[m.which]) for m in matrices)
        kl += sum(candidate.kl for candidate in candidates)
        size = self.overheads.fixed + sum(candidate.overheads.fixed for candidate in candidates)
        size += sum(m.bytes_with(bits[m.which]) for m in matrices)
        return Allocation(bits, {m.which: 8 * m.plane for m in matrices}, size, kl, price, meshes)

    def _filled(self, larger: Allocation, smaller: Allocation, size: int) -> Allocation:
        """Many rare tokens cost alike, and change their bits at one price. As many as there is
        room for take those of the larger plan."""
        bits, room = dict(smaller.bits), size - smaller.size
        for matrix in (matrix for matrix in self._matrices if matrix.which.block is None):
            own, more = bits[matrix.which], larger.bits[matrix.which]
            most = room + matrix.bytes_with(own)
            for count in range(0, len(own), TOKENS_TOGETHER):
                mixed = np.concatenate([more[:count], own[count:]])
                if matrix.bytes_with(mixed) <= most:
                    bits[matrix.which] = mixed
            room = most - matrix.bytes_with(bits[matrix.which])
        return min(smaller, self._plan(bits, smaller.price, smaller.meshes), key=lambda p: p.kl)

    def _meshes_at(self, price: float) -> tuple[PlannedMesh, ...]:
        """The meshes that gain the most together, with no two in one place."""
        worth = self.worth(price)
        best: dict[int, tuple[float, tuple[PlannedMesh, ...]]] = {0: (0.0, ())}
        """The greatest gain, with its meshes, within each number of half-blocks from the start."""
        for mesh in sorted(self._candidates, key=lambda mesh: mesh.halves.stop):
            candidate, stop = self._candidates[mesh], mesh.halves.stop
            own = sum(m.worth(m.bits_at(price), price) for m in self._mesh_matrices[mesh])
            own += candidate.kl + price * candidate.overheads.fixed
            gain, chosen = max(found for at, found in best.items() if at <= mesh.halves.start)
            gain += sum(worth[which] for which in mesh.replaced) - own
            best[stop] = max(best.get(stop, best[0]), (gain, (*chosen, mesh)))
        return max(best.values())[1]


class _Matrix:
    """Its rows go in runs: those of the vocabulary in their order, and others by their costs.

    Each expert is a run alone, and a change of bits between two of them costs nothing.
    """

    def __init__(self, which: Map, costs: Singles, overheads: Overheads) -> None:
        self.which, self.costs, self._overheads = which, costs.astype(np.float64), overheads
        self.plane = overheads.shapes[which][1] // 8
        if which.block is None:
            places, self._cut = np.arange(len(costs)) // TOKENS_TOGETHER, 2.0 * overheads.slice
        elif which.of_experts:
            places, self._cut = np.arange(len(costs)), 0.0
        else:
            places = np.argsort(np.argsort(-costs, kind="stable")) // ROWS_TOGETHER
            self._cut = overheads.of_pieces(which, 2) + SLOWING * 4 * self.plane * len(costs)
        self._runs = places
        self._kl = np.outer(np.bincount(places, self.costs), DISTORTIONS)
        self._bytes = np.outer(np.bincount(places) * self.plane, BITS)

    def bits_at(self, price: float) -> Bits:
        if not price:
            return np.full(len(self._runs), BITS[-1])
        if self.which.of_experts:
            return np.asarray(BITS[(self._kl + price * self._bytes).argmin(axis=1)])
        path = self._cheapest(price, cut := price * self._cut)
        while self.which.block is not None and len(set(path)) > MOST_PIECES:
            path = self._cheapest(price, cut := 2 * cut)
        return BITS[path][self._runs]

    def _cheapest(self, price: float, cut: float) -> list[int]:
        """The cheapest path through the runs, on which each change of bits costs `cut`."""
        totals = self._kl + price * self._bytes
        for before, own in pairwise(totals):
            own += np.minimum(before, before.min() + cut)
        path = [int(totals[-1].argmin())]
        for own in totals[-2::-1]:
            path.append(path[-1] if own[path[-1]] <= own.min() + cut else int(own.argmin()))
        return path[::-1]

    def kl_with(self, bits: Bits) -> float:
        return float(self.costs @ DISTORTIONS[BITS.searchsorted(bits)])

    def worth(self, bits: Bits, price: float) -> float:
        return self.kl_with(bits) + price * self.bytes_with(bits)

    def bytes_with(self, bits: Bits) -> int:
        planes = int(bits.sum() * self.plane)
        if self.which.block is None:
            return planes + len(slices_of(bits)) * self._overheads.slice
        return planes + self._overheads.of_pieces(self.which, len(np.unique(bits)))
