"""Quantises a model to a few plans, and lets validation text choose among them."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...runtime import HdccError
from ..model.kv_cache import suits_byte_cache, with_wide_cache
from ..model.native import Ids
from ..model.packing import Packer
from ..model.plan import Plan
from ..model.probes import Distance, Reference
from ..model.quantiser import QuantisedModel, quantise_model
from .mesh_candidates import mesh_candidates
from .meshes import MeshFitter
from .overheads import Overheads
from .planner import BITS, Allocation, Planner
from .sensitivity import RowSensitivities
from .sizes import in_megabytes

USUAL_TRIES, MOST_FAILURES = 4, 6
"""A search ends after the first number if a try has passed. After the second, it tries 8 bits."""
CLOSE_ENOUGH = 0.85
"""The search for the smallest ends at a model whose error is this share of what the gate allows."""
USUAL_SHARE = 0.4
"""The share of the validation KL that the sensitivities usually predict."""
MISSES_A_ROOT = 0.68
"""The usual share of next tokens that differ, over the root of the KL."""


class Gate(NamedTuple):
    kl: float = 0.05
    agreement: float = 0.95


@dataclass(frozen=True)
class Tried:
    allocation: Allocation
    stages: QuantisedModel
    cache_bits: int
    distance: Distance
    cautious: Distance
    """The distance made worse by two standard errors, over the passages."""

    def passes(self, gate: Gate) -> bool:
        return self.cautious.kl <= gate.kl and self.cautious.agreement >= gate.agreement

    def excess(self, gate: Gate) -> float:
        """How many times too large the error is. Misses grow with its root."""
        misses = (1 - self.cautious.agreement) / max(1 - gate.agreement, 1e-9)
        return max(self.cautious.kl / max(gate.kl, 1e-12), misses**2, 1e-3)


def planner_from(sensitivities: RowSensitivities, overheads: Overheads) -> Planner:
    costs = {which: sensitivities.costs(which) for which in overheads.shapes}
    in_blocks = [which for which in costs if which.block is not None and not which.of_experts]
    firsts = [which for which in in_blocks if sensitivities.weighting(which).first.own_bias]
    return Planner(costs, overheads.with_firsts(firsts))


class PlanSearch:
    def __init__(
        self,
        packer: Packer,
        sensitivities: RowSensitivities,
        overheads: Overheads,
        fitted: Ids,
        validation: Ids,
        meshes: bool,
        note: Callable[[str], None],
    ) -> None:
        self._packer, self._sensitivities, self._fitted = packer, sensitivities, fitted
        self._meshes, self._note = meshes, note
        self._planner = planner_from(sensitivities, overheads)
        self.reference = Reference(packer.native, validation)
        self.attempts: list[dict[str, Any]] = []

    def within(self, size: int) -> Tried:
        return self._best(self._planner.within(size), size)

    def _best(self, plain: Allocation, size: int) -> Tried:
        """The better of an allocation with no meshes, and the best of `size` that may have some.

        A mesh's error is too large to predict well, so validation has the last word.
        """
        allocations, planner = [plain], self._planner
        if self._meshes and plain.price:
            worth = planner.worth(plain.price)  # An upper bound: meshes only lower the price.
            candidates = mesh_candidates(
                worth, self._packer.native, self._sensitivities, planner.overheads
            )
            if candidates and (rival := planner.with_candidates(candidates).within(size)).meshes:
                allocations.append(rival)
        return min(map(self._attempt, allocations), key=lambda tried: tried.distance.kl)

    def _attempt(self, allocation: Allocation) -> Tried:
        size, meshes = in_megabytes(allocation.size), "meshes" if allocation.meshes else "no meshes"
        self._note(f"Quantising: to {size} with {meshes}, on {len(self._fitted)} passages")
        native, known = self._packer.native, self._sensitivities
        fitters = [MeshFitter(mesh, native.architecture, known) for mesh in allocation.meshes]
        plan = Plan(allocation.bits, sensitivities=known, meshes=fitters)
        cache = known.cache.made_from(self._fitted, allocation.meshes, [*allocation.bits.values()])
        stages = quantise_model(native, plan, self._fitted, cache)
        found = self.reference.by_passage(self._packer.run(stages))
        cache_bits = 8 if suits_byte_cache(self.reference, stages, found[:, 0].mean()) else 16
        if cache_bits > 8:
            stages = with_wide_cache(stages, self._packer.scratch)
            found = self.reference.by_passage(self._packer.run(stages))
        means, margins = found.mean(axis=0), 2 * found.std(axis=0) / math.sqrt(len(found) - 1 or 1)
        distance, cautious = (Distance(*own.tolist()) for own in (means, means + margins * [1, -1]))
        self._note(f"Validation KL is {distance.kl:.4f}, and agreement {distance.agreement:.2%}")
        planned = {
            "bytes": allocation.size,
            "meshes": len(allocation.meshes),
            "predicted_kl": allocation.kl,
        }
        self.attempts.append(planned | distance._asdict())
        return Tried(allocation, stages, cache_bits, distance, cautious)

    def smallest(self, gate: Gate) -> Tried:
        """Each try corrects the prediction, the more boldly the longer none has passed."""
        aim = USUAL_SHARE * min(gate.kl, ((1 - gate.agreement) / MISSES_A_ROOT) ** 2)
        best: Tried | None = None
        failures, failed, largest = 0, 0, self._planner.reaching(-1)
        for tries in itertools.count():
            if best and (best.excess(gate) >= CLOSE_ENOUGH or tries >= USUAL_TRIES):
                break
            allocation = self._planner.reaching(aim) if failures < MOST_FAILURES else largest
            if best and not failed < allocation.size < best.allocation.size:
                break
            if (tried := self._best(allocation, allocation.size)).passes(gate):
                best = tried
            elif allocation.size == largest.size:
                break
            else:
                failures, failed = failures + 1, allocation.size
            boldness = 1.25 if best else 0.5 + 0.75 * failures
            aim = allocation.kl * (0.93 / tried.excess(gate)) ** boldness
        if best is None:
            raise HdccError(
                f"no size is sure to pass the gate of KL {gate.kl:g} and agreement "
                f"{gate.agreement:.2%}: at {BITS[-1]:g} bits, validation KL is up to "
                f"{tried.cautious.kl:.3g} and agreement down to {tried.cautious.agreement:.2%}. "
                "Ease --gate-kl or --gate-agreement, or give --size"
            )
        return best
