"""Rounds a model to some plans, and lets validation text choose among them."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...runtime import HdccError
from ..model.native import Ids
from ..model.packing import Packer
from ..model.probes import Distance, Reference
from ..model.shelf import Shelf
from .offers import offers_within
from .overheads import Overheads
from .planner import BITS, Plan, Planner
from .rounding import round_to
from .sizes import in_megabytes
from .survey import Survey

USUAL_TRIES, MOST_FAILURES = 4, 6
"""A search ends after the first number if a try has passed. After the second, it tries 8 bits."""
CLOSE_ENOUGH = 0.85
"""The search for the smallest ends at a model whose error is this share of what the gate allows."""
USUAL_SHARE = 0.4
"""Of the validation KL, that which a survey predicts."""
MISSES_A_ROOT = 0.68
"""The usual share of next tokens that differ, over the root of the KL."""


class Gate(NamedTuple):
    kl: float = 0.05
    agreement: float = 0.95


@dataclass(frozen=True)
class Tried:
    plan: Plan
    stages: Shelf
    distance: Distance
    cautious: Distance
    """Worse by two standard errors, over the passages."""

    def passes(self, gate: Gate) -> bool:
        return self.cautious.kl <= gate.kl and self.cautious.agreement >= gate.agreement

    def excess(self, gate: Gate) -> float:
        """How many times too large the error is. Misses grow with its root."""
        misses = (1 - self.cautious.agreement) / max(1 - gate.agreement, 1e-9)
        return max(self.cautious.kl / max(gate.kl, 1e-12), misses**2, 1e-3)


def planner_from(survey: Survey, overheads: Overheads) -> Planner:
    costs, firsts = {}, set()
    for which in overheads.shapes:
        costs[which] = (own := survey[which]).costs
        firsts |= {which} if own.first_apart else set()
    return Planner(costs, overheads.with_firsts(firsts))


class Search:
    def __init__(
        self,
        packer: Packer,
        survey: Survey,
        overheads: Overheads,
        fitted: Ids,
        validation: Ids,
        meshes: bool,
        note: Callable[[str], None],
    ) -> None:
        self._packer, self._survey, self._fitted = packer, survey, fitted
        self._meshes, self._note = meshes, note
        self._planner = planner_from(survey, overheads)
        self.reference = Reference(packer.native, validation)
        self.attempts: list[dict[str, Any]] = []

    def within(self, size: int) -> Tried:
        return self._best(self._planner.within(size), size)

    def _best(self, plain: Plan, size: int) -> Tried:
        """Of a plan with no meshes, and the best within `size` that may have some.

        A mesh's error is too large to predict well, so validation has the last word.
        """
        plans, planner = [plain], self._planner
        if self._meshes and plain.price:
            worth = planner.worth(plain.price)  # Meshes only lower the price, and so this.
            offers = offers_within(worth, self._packer.native, self._survey, planner.overheads)
            if offers and (rival := planner.offered(offers).within(size)).meshes:
                plans.append(rival)
        return min(map(self._attempt, plans), key=lambda tried: tried.distance.kl)

    def _attempt(self, plan: Plan) -> Tried:
        meshes = "meshes" if plan.meshes else "no meshes"
        self._note(
            f"Rounding: to {in_megabytes(plan.size)} with {meshes}, on {len(self._fitted)} passages"
        )
        stages = round_to(plan, self._packer.native, self._survey, self._fitted)
        found = self.reference.by_passage(self._packer.run(stages))
        means, margins = found.mean(axis=0), 2 * found.std(axis=0) / math.sqrt(len(found) - 1 or 1)
        distance, cautious = (Distance(*own.tolist()) for own in (means, means + margins * [1, -1]))
        self._note(f"Validation KL is {distance.kl:.4f}, and agreement {distance.agreement:.2%}")
        planned = {"bytes": plan.size, "meshes": len(plan.meshes), "predicted_kl": plan.kl}
        self.attempts.append(planned | distance._asdict())
        return Tried(plan, stages, distance, cautious)

    def smallest(self, gate: Gate) -> Tried:
        """Each try corrects the prediction, the more boldly the longer none has passed."""
        aim = USUAL_SHARE * min(gate.kl, ((1 - gate.agreement) / MISSES_A_ROOT) ** 2)
        best: Tried | None = None
        failures, failed, largest = 0, 0, self._planner.reaching(-1)
        for tries in itertools.count():
            if best and (best.excess(gate) >= CLOSE_ENOUGH or tries >= USUAL_TRIES):
                break
            plan = self._planner.reaching(aim) if failures < MOST_FAILURES else largest
            if best and not failed < plan.size < best.plan.size:
                break
            if (tried := self._best(plan, plan.size)).passes(gate):
                best = tried
            elif plan.size == largest.size:
                break
            else:
                failures, failed = failures + 1, plan.size
            boldness = 1.25 if best else 0.5 + 0.75 * failures
            aim = plan.kl * (0.93 / tried.excess(gate)) ** boldness
        if best is None:
            raise HdccError(
                f"no size is sure to pass the gate of KL {gate.kl:g} and agreement "
                f"{gate.agreement:.2%}: at {BITS[-1]} bits, validation KL is up to "
                f"{tried.cautious.kl:.3g} and agreement down to {tried.cautious.agreement:.2%}. "
                "Ease --gate-kl or --gate-agreement, or give --size"
            )
        return best
