"""From a checkpoint to the best model within a size, or to the smallest that passes a gate."""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from ...runtime import HdccError
from ...runtime.files import MANIFEST, PathLike
from ...runtime.format.model_file import Stage
from ..compiled import Compiled
from ..model.native import Ids, NativeModel, compilable_checkpoint
from ..model.packing import Packer
from ..model.passages import written_by
from ..model.pipeline import drafted
from ..model.probes import Distance, Reference
from ..names import public_name
from ..openings import FITTING
from .keeping import Arrays, Kept
from .offers import offers_within
from .overheads import Overheads
from .planner import BITS, Plan, Planner, slices_of
from .rounding import round_to
from .sizes import in_megabytes, parse_size
from .survey import Survey

PASSAGE_TOKENS = 192
FITTED_TOKENS, SURVEYED_TOKENS, VALIDATION_TOKENS = 24_576, 6_144, 6_144
"""At an effort of 1. The last is for a gate, and a size needs a quarter of it."""
PREDICTING_TOKENS = 2_048
LEAST_PASSAGES, MOST_EFFORT = 4, 64
LATEST_START = 8
"""Half of the written passages lose up to this many tokens, so that any token may come first."""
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
class OwnText:
    """Passages of the user's, each `Sizer.length` long. The model writes any others needed."""

    fitted: Ids
    validation: Ids
    record: dict[str, Any] = field(default_factory=dict)
    """What tells whether a text is held out from these."""
    alone: bool = False
    """Whether the model writes none, however few these are."""


@dataclass(frozen=True)
class Tried:
    plan: Plan
    stages: list[Stage]
    distance: Distance
    cautious: Distance
    """Worse by two standard errors, over the passages."""

    def passes(self, gate: Gate) -> bool:
        return self.cautious.kl <= gate.kl and self.cautious.agreement >= gate.agreement

    def excess(self, gate: Gate) -> float:
        """How many times too large the error is. Misses grow with its root."""
        misses = (1 - self.cautious.agreement) / max(1 - gate.agreement, 1e-9)
        return max(self.cautious.kl / max(gate.kl, 1e-12), misses**2, 1e-3)


def compile_within(
    model: PathLike,
    size: int | str | Gate,
    *,
    effort: float = 1.0,
    meshes: bool = True,
    name: str | None = None,
) -> Compiled:
    """The best model of at most `size`, as in `"70MB"`; or the smallest that passes a `Gate`."""
    with TemporaryDirectory(prefix="hdcc-") as folder:
        return Sizer(model, size, effort=effort, meshes=meshes, name=name).run(Path(folder))


def predicted_size(model: PathLike, kl: float, ids: Ids, work: Path) -> int | None:
    """Of the model that would have this KL, from a survey of a few of the passages `ids`. It is
    None if no size would."""
    sizer, ids = Sizer(model, Gate()), ids[: -(-PREDICTING_TOKENS // ids.shape[1])]
    kept, aim = sizer.kept_in(work), kl * USUAL_SHARE
    search = _Search(sizer.packer, ids, len(ids), ids, sizer.overheads, kept, print, meshes=False)
    plan = search.planner.reaching(aim)
    return plan.size if plan.kl <= aim else None


class Sizer:
    """Making one refuses what cannot be done, and does none of the work."""

    def __init__(
        self,
        model: PathLike,
        size: int | str | Gate,
        *,
        effort: float = 1.0,
        passages: int | None = None,
        seed: int = 0,
        meshes: bool = True,
        name: str | None = None,
    ) -> None:
        self.goal, self._seed = size if isinstance(size, Gate) else parse_size(size), seed
        self._meshes = meshes
        if not 0 < effort <= MOST_EFFORT:
            raise HdccError(f"--effort must be above 0 and at most {MOST_EFFORT}, not {effort}")
        self._folder = folder = compilable_checkpoint(model)
        if (folder / MANIFEST).exists():
            raise HdccError(f"{model} is a result of hdcc: give the model that it was made from")
        self.native = native = NativeModel(folder)
        native.check_tensors()
        self.packer = Packer.of(native, folder, public_name(name or str(model)))
        self.overheads = self._overheads({})
        self.length = min(PASSAGE_TOKENS, native.architecture.context)
        validated = VALIDATION_TOKENS * max(effort, 0.5) / (1 if isinstance(size, Gate) else 4)
        self.fitted, self.surveyed, self.validated = (
            max(LEAST_PASSAGES, round(tokens / PASSAGE_TOKENS))
            for tokens in (FITTED_TOKENS * effort, SURVEYED_TOKENS * effort**0.5, validated)
        )
        """How many passages each part of the work takes."""
        self.fitted = min(self.fitted, passages or self.fitted)
        self.surveyed = min(self.surveyed, self.fitted)

    def written_beside(self, text: OwnText) -> int:
        """How many passages the model writes to fit on."""
        return 0 if text.alone else max(self.fitted - len(text.fitted), 0)

    def _overheads(self, record: dict[str, Any]) -> Overheads:
        overheads = Overheads.of(self.packer, record)
        if isinstance(self.goal, int) and self.goal < (least := overheads.uniform(BITS[0])):
            raise HdccError(
                f"--size is {self.goal:,} bytes, and {self.packer.about['model']} needs at least "
                f"{in_megabytes(least)}, at {BITS[0]} bits for every weight"
            )
        return overheads

    def run(
        self, work: Path, text: OwnText | None = None, note: Callable[[str], None] = lambda _: None
    ) -> Compiled:
        """The folder `work` keeps what is done, for a later call to resume from or to share."""
        record = {"fitting": text.record} if text else {}
        overheads = self._overheads(record) if text else self.overheads
        kept = self.kept_in(work)
        fitted, validation = self._passages(kept, text)
        note("Surveying: what an error costs in each row")
        search = _Search(
            self.packer, fitted, self.surveyed, validation, overheads, kept, note, self._meshes
        )
        if isinstance(self.goal, Gate):
            best = search.smallest(self.goal)
        else:
            best = search.best(search.planner.within(self.goal), self.goal)

        record["precision"] = _precision(best.plan, overheads)
        record["windows"] = [[m.first, m.last] for m in best.plan.meshes if m.replaces == "window"]
        record["probes"] = search.reference.record(best.distance, fitted.size)
        compiled = self.packer.finish(best.stages, record, validation)
        if len(compiled.data) > (best.plan.size if isinstance(self.goal, Gate) else self.goal):
            raise HdccError("the model is larger than its plan, which is a fault in hdcc")
        return Compiled(compiled.data, compiled.report | {"attempts": search.attempts})

    def kept_in(self, work: Path) -> Kept:
        paths = filter(Path.is_file, self._folder.iterdir())
        files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return Kept(work).made_from(sorted(files), self.packer.about)

    def _passages(self, kept: Kept, text: OwnText | None) -> tuple[Ids, Ids]:
        """Those to fit on, in a random order, and those to validate on."""
        own = [text.fitted] if text else []
        count = self.written_beside(text) if text else self.fitted
        if wanted := count + (0 if text else self.validated):
            origin = kept.made_from(wanted, self.length, self._seed)
            written = origin.once("text", lambda: self._write(wanted))["ids"]
            own.append(written[:count])
        fitted = np.random.default_rng(self._seed).permutation(np.vstack(own))
        return fitted, text.validation if text else written[count:]

    def _write(self, count: int) -> Arrays:
        openings = self.packer.openings(FITTING, self._seed)
        length = min(self.length + LATEST_START, self.native.architecture.context)
        rows = written_by(drafted(self.packer, openings), openings, count, length, self._seed)
        shared = sum(1 for _ in itertools.takewhile(_alike, zip(*openings, strict=False)))
        lost = np.random.default_rng(self._seed).integers(length - self.length + 1, size=count)
        lost[::2] = 0
        columns = np.arange(self.length)
        return {"ids": np.take_along_axis(rows, columns + np.outer(lost, columns >= shared), 1)}


def _alike(tokens: tuple[int, ...]) -> bool:
    """Whether every opening has the same token here, as a tokenizer's own opening gives."""
    return len(set(tokens)) == 1


class _Search:
    def __init__(
        self,
        packer: Packer,
        fitted: Ids,
        surveyed: int,
        validation: Ids,
        overheads: Overheads,
        kept: Kept,
        note: Callable[[str], None],
        meshes: bool,
    ) -> None:
        self._packer, self._fitted, self._validation = packer, fitted, validation
        self._note, self._meshes = note, meshes
        self._survey = Survey(packer.native, fitted[:surveyed], fitted.size, kept)
        costs, firsts = {}, set()
        for which in overheads.shapes:
            costs[which] = (own := self._survey[which]).costs
            firsts |= {which} if own.first_apart else set()
        self._costs, self._overheads = costs, overheads.with_firsts(firsts)
        self.planner = Planner(costs, self._overheads)
        self.attempts: list[dict[str, Any]] = []

    @cached_property
    def reference(self) -> Reference:
        return Reference(self._packer.native, self._validation)

    def best(self, plain: Plan, size: int) -> Tried:
        """Of a plan with no meshes, and the best within `size` that may have some.

        A mesh's error is too large to predict well, so validation has the last word.
        """
        plans = [plain]
        if self._meshes and plain.price:  # Meshes only lower the price, and a place's worth.
            worth = self.planner.worth(plain.price)
            offers = offers_within(worth, self._packer.native, self._survey, self._overheads)
            if (
                offers
                and (rival := Planner(self._costs, self._overheads, offers).within(size)).meshes
            ):
                plans.append(rival)
        return min(map(self.attempt, plans), key=lambda tried: tried.distance.kl)

    def attempt(self, plan: Plan) -> Tried:
        meshes = "meshes" if plan.meshes else "no meshes"
        self._note(
            f"Rounding: to {in_megabytes(plan.size)} with {meshes}, on {len(self._fitted)} passages"
        )
        stages = round_to(plan, self._packer.native, self._survey, self._fitted)
        found = self.reference.by_passage(self._packer.run(stages))
        means, margins = found.mean(axis=0), 2 * found.std(axis=0) / math.sqrt(len(found) - 1 or 1)
        distance, cautious = (Distance(*own.tolist()) for own in (means, means + margins * [1, -1]))
        self._note(f"Validation KL is {distance.kl:.4f}, and agreement {distance.agreement:.2%}")
        self.attempts.append(
            {
                "bytes": plan.size,
                "meshes": len(plan.meshes),
                "predicted_kl": plan.kl,
                **distance._asdict(),
            }
        )
        return Tried(plan, stages, distance, cautious)

    def smallest(self, gate: Gate) -> Tried:
        """Each try corrects the prediction, the more boldly the longer none has passed."""
        aim = USUAL_SHARE * min(gate.kl, ((1 - gate.agreement) / MISSES_A_ROOT) ** 2)
        best: Tried | None = None
        failures, failed, largest = 0, 0, self.planner.reaching(-1)
        for tries in itertools.count():
            if best and (best.excess(gate) >= CLOSE_ENOUGH or tries >= USUAL_TRIES):
                break
            plan = self.planner.reaching(aim) if failures < MOST_FAILURES else largest
            if best and not failed < plan.size < best.plan.size:
                break
            if (tried := self.best(plan, plan.size)).passes(gate):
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


def _precision(plan: Plan, overheads: Overheads) -> dict[str, Any]:
    """For the record: each matrix's runs of rows, as pairs of their bits and their number."""
    rows = {}
    for which, bits in plan.bits.items():
        if which.block is None:
            rows[str(which)] = [
                [int(bits[own.start]), own.stop - own.start] for own in slices_of(bits)
            ]
        else:
            rows[str(which)] = np.transpose(np.unique(bits, return_counts=True)).tolist()
    planes = {which: int(bits.sum()) * plan.widths[which] for which, bits in plan.bits.items()}
    weights = {which: math.prod(shape) for which, shape in overheads.shapes.items()}
    windows = {
        n: range(m.first, m.last + 1) for m in plan.meshes for n in range(m.first, m.last + 1)
    }

    def mean(blocks: Collection[int | None]) -> float:
        """For each weight of the native model."""
        spent, native = (
            sum(count for which, count in counts.items() if which.block in blocks)
            for counts in (planes, weights)
        )
        return round(spent / native, 2)

    blocks = range(len(overheads.blocks))
    return {
        "weight_bits": mean([None, *blocks]),
        "operand_bits": 8,
        "blocks": [mean(windows.get(n, [n])) for n in blocks],
        "meshes": [mesh._asdict() for mesh in plan.meshes],
        "rows": rows,
    }
