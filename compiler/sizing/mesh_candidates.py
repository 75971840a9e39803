"""Finds what each mesh would cost in output KL and in bytes, for the planner to choose among.

An error `e` in the residual costs half the mean square of `g . e`, where `g` is the probe's
gradient there. A mesh is fitted and measured only if its place is worth enough at the plan's price.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ..disk_cache import Arrays
from ..graph.block_arrays import BlockArrays
from ..graph.ops import Singles
from ..model import decoder
from ..model.architecture import Part, Parts
from ..model.native import NativeModel
from ..model.plan import Map
from ..progress import track
from ..quantise.hadamard import LEAST_LEVELS
from .meshes import PlannedMesh, fitted_maps, rows_of, seen_by_mesh, with_mesh, with_neurons
from .overheads import Overheads
from .planner import MeshCandidate
from .sensitivity import RowSensitivities, kl_of, less_means

LONGEST_WINDOW = 3
RANK_SHARES = 1 / 16, 1 / 8, 1 / 4, 1 / 2
"""The ranks to try, as shares of the model's width."""
GATE_SHARES = 7 / 8, 3 / 4, 5 / 8, 1 / 2, 1 / 4
"""The numbers of gates to try, as shares of an MLP's neurons."""
LEAST_LEFT = 0.4
"""No mesh is expected to leave less than this share of the KL of adding the mean update."""


def mesh_candidates(
    worth: Mapping[Map, float],
    native: NativeModel,
    sensitivities: RowSensitivities,
    overheads: Overheads,
) -> list[MeshCandidate]:
    """`worth` is what each matrix costs in a plan with no meshes: its KL and its bytes' price."""
    trials, blocks = _MeshTrials(native, sensitivities, overheads), range(native.depth)
    places = [
        *(PlannedMesh("attention", n, n) for n in blocks),
        *(PlannedMesh("mlp", n, n) for n in blocks),
        *(PlannedMesh("window", n, m) for n in blocks for m in blocks[n : n + LONGEST_WINDOW]),
    ]
    return [
        candidate
        for place in track(places, "Trying meshes")
        for candidate in trials.at(place, sum(worth[which] for which in place.replaced))
    ]


def _sizes(shares: Sequence[float], whole: int) -> list[int]:
    """Round the shares up to sizes that a Hadamard rotation need not pad."""
    unit = 1 << LEAST_LEVELS
    return sorted({min(whole, unit * int(np.ceil(share * whole / unit))) for share in shares})


class _MeshTrials:
    def __init__(
        self, native: NativeModel, sensitivities: RowSensitivities, overheads: Overheads
    ) -> None:
        self._native, self._sensitivities, self._overheads = native, sensitivities, overheads
        self._cache = sensitivities.cache
        self._ranks = [rank for rank in _sizes(RANK_SHARES, native.architecture.width) if rank >= 8]

    def at(self, place: PlannedMesh, worth: float) -> Iterator[MeshCandidate]:
        if place.replaces == "mlp":
            yield from self._gates(place, worth)
            return
        name = "{} {} {}".format(*place)
        skipped = float(self._cache.once(name, partial(self._skipped, place))["kl"])
        if LEAST_LEFT * skipped < worth and len(self._sensitivities.ids) > 2:
            kls = self._cache.once(f"{name} fitted", partial(self._fitted, place))["kls"]
            for rank, kl in zip(self._ranks, kls.tolist(), strict=True):
                if kl < worth:
                    yield self._ranked(place._replace(size=rank), kl, max(skipped - kl, 0))

    def _gates(self, place: PlannedMesh, worth: float) -> Iterator[MeshCandidate]:
        found, up, down = self._sensitivities.block(place.first), *place.replaced
        total = len(found["neurons"])
        for count in _sizes(GATE_SHARES, total):
            if count < total and (kl := found["dropped"][count]) < worth * (1 - count / total):
                neurons = self._sensitivities.neurons(place.first, count)
                costs = self._sensitivities.costs(up)
                parts = with_neurons(self._native.block(place.first), neurons)
                own = {up: costs[rows_of(neurons, len(costs), total)]}
                own[down] = self._sensitivities.costs(down) * (1 + count / total) / 2
                yield self._candidate(place._replace(size=count), kl, parts, own)

    def _ranked(self, mesh: PlannedMesh, kl: float, gained: float) -> MeshCandidate:
        """An error as large as the weights, in either map, would undo what is `gained`."""
        width = self._native.architecture.width
        shapes = {"encoder": (mesh.size, width), "decoder": (width, mesh.size)}
        maps = {name: Part(np.zeros(shape, np.float32)) for name, shape in shapes.items()}
        costs = {
            Map(name, mesh.first): np.full(rows, gained / rows, np.float32)
            for name, (rows, _) in shapes.items()
        }
        parts = with_mesh(self._native.block(mesh.first), mesh, maps)
        return self._candidate(mesh, kl, parts, costs)

    def _candidate(
        self, mesh: PlannedMesh, kl: float, parts: Parts, costs: Mapping[Map, Singles]
    ) -> MeshCandidate:
        overheads = self._overheads.change(self._native, range(mesh.first, mesh.last + 1), parts)
        return MeshCandidate(mesh, float(kl), costs, overheads)

    def _ends(self, window: PlannedMesh) -> tuple[Singles, Singles]:
        """A window's update, and the probe's gradient there."""
        given, made = map(self._sensitivities.input, (window.first, window.last + 1))
        return made - given, self._sensitivities.gradient(window.last)

    def _skipped(self, place: PlannedMesh) -> Arrays:
        if place.replaces == "attention":
            return {"kl": self._sensitivities.block(place.first)["unattended"]}
        update, gradient = self._ends(place)
        return {"kl": kl_of(gradient, less_means(update))}

    def _fitted(self, place: PlannedMesh) -> Arrays:
        """Each mesh is fitted on two thirds of the passages. What share of the error it leaves on
        the others, it is taken to leave on all, but for their first tokens."""
        a, x = self._native.architecture, self._sensitivities.input(place.first)
        if place.replaces == "window":
            update, gradient = self._ends(place)
        else:
            made = self._sensitivities.taped(place.first)[0].affines["out"][1]
            update, gradient = made.value, np.asarray(made.gradient)
        seen = seen_by_mesh(a, self._native.block(place.first), x)
        some, others = slice(len(x) // 3, None), slice(len(x) // 3)
        error = less_means(update)
        metric = self._sensitivities.weighting(place.replaced[-1]).output_hessian
        firsts = kl_of(gradient[:, :1], error[:, :1]) / x.shape[1]
        scale = (kl_of(gradient, error) - firsts) / (
            kl_of(gradient[others, 1:], error[others, 1:]) + 1e-30
        )
        kls = []
        for maps in fitted_maps(seen[some], update[some], metric, self._ranks):
            left = update[others] - decoder.block(BlockArrays(), a, place.first, maps, seen[others])
            kls.append(firsts + scale * kl_of(gradient[others, 1:], left[:, 1:]))
        return {"kls": np.array(kls)}
