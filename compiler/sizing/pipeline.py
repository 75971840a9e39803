"""From a checkpoint to the best model within a size, or to the smallest that passes a gate."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime import HdccError
from ...runtime.files import MANIFEST, PathLike
from ...runtime.format.trellis import in_bits
from ..compiled import Compiled
from ..disk_cache import Arrays, DiskCache, Folder, Scratch
from ..model.native import Ids, NativeModel, compilable_checkpoint
from ..model.packing import Packer
from ..model.passages import written_by
from ..model.pipeline import first_draft
from ..model.plan import slices_of
from ..names import public_name
from ..prompts import FITTING
from .overheads import Overheads
from .planner import BITS, Allocation
from .search import Gate, PlanSearch, planner_from
from .sensitivity import RowSensitivities
from .sizes import in_megabytes, parse_size

PASSAGE_TOKENS = 192
FITTED_TOKENS, PROBED_TOKENS, VALIDATION_TOKENS = 24_576, 6_144, 6_144
"""These are for an effort of 1. A gate validates on the last number, and a size on a quarter."""
TOKENS_A_CHANNEL = 4
"""A Hessian needs text in proportion to its side, so a wide model is fitted on more."""
PREDICTING_TOKENS, PREDICTED_SHARE = 2_048, 0.8
"""Sensitivities from so many tokens find this share of the KL that a report would measure."""
LEAST_PASSAGES, MOST_EFFORT = 4, 64
LATEST_START = 8
"""Half of the written passages lose up to this many tokens, so that any token may come first."""


@dataclass(frozen=True)
class OwnText:
    """Passages of the user's, each `Sizer.length` long. The model writes any others needed."""

    fitted: Ids
    validation: Ids
    record: dict[str, Any] = field(default_factory=dict)
    """What tells whether a text is held out from these."""
    alone: bool = False
    """Whether the model writes none, however few these are."""


def compile_within(
    model: PathLike,
    size: int | str | Gate,
    *,
    effort: float = 1.0,
    meshes: bool = True,
    name: str | None = None,
    revision: str | None = None,
    adapter: PathLike | None = None,
) -> Compiled:
    """The best model of at most `size`, as in `"70MB"`; or the smallest that passes a `Gate`."""
    return Sizer(
        model, size, effort=effort, meshes=meshes, name=name, revision=revision, adapter=adapter
    ).run()


def predicted_size(
    model: PathLike,
    kl: float,
    ids: Ids,
    work: Path,
    *,
    revision: str | None = None,
    adapter: PathLike | None = None,
) -> int | None:
    """The size that would have this KL, judged on a few of the passages `ids`; or None."""
    sizer = Sizer(model, Gate(), revision=revision, adapter=adapter)
    ids = ids[: -(-PREDICTING_TOKENS // ids.shape[1])]
    sensitivities = RowSensitivities(sizer.native, ids, ids.size, sizer.cache_in(work))
    plan = planner_from(sensitivities, sizer.overheads).reaching(aim := kl * PREDICTED_SHARE)
    return max(plan.size, sizer.overheads.uniform(BITS[0])) if plan.kl <= aim else None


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
        revision: str | None = None,
        adapter: PathLike | None = None,
    ) -> None:
        self.goal, self._seed = size if isinstance(size, Gate) else parse_size(size), seed
        if not 0 < effort <= MOST_EFFORT:
            raise HdccError(f"--effort must be above 0 and at most {MOST_EFFORT}, not {effort}")
        checkpoint = compilable_checkpoint(model, revision, adapter)
        if (checkpoint.folder / MANIFEST).exists():
            raise HdccError(f"{model} is a result of hdcc: give the model that it was made from")
        self.native = native = NativeModel(checkpoint)
        native.check_tensors()
        self.packer = Packer.of(native, checkpoint, public_name(name or str(model)))
        self.overheads = self._overheads({})
        self.length = min(PASSAGE_TOKENS, native.architecture.context)
        validated = VALIDATION_TOKENS * max(effort, 0.5) / (1 if isinstance(size, Gate) else 4)
        a = native.architecture
        self.meshes = meshes and not a.mixture and not a.side
        fitted = max(FITTED_TOKENS, TOKENS_A_CHANNEL * max(a.width, a.intermediate_size))
        self.fitted, self.probed, self.validated = (
            max(LEAST_PASSAGES, round(tokens / PASSAGE_TOKENS))
            for tokens in (fitted * effort, PROBED_TOKENS * effort**0.5, validated)
        )
        """How many passages each part of the work takes."""
        self.fitted = min(self.fitted, passages or self.fitted)
        self.probed = min(self.probed, self.fitted)

    def written_beside(self, text: OwnText) -> int:
        """How many passages the model writes to fit on."""
        return 0 if text.alone else max(self.fitted - len(text.fitted), 0)

    def _overheads(self, record: dict[str, Any]) -> Overheads:
        overheads = Overheads.of(self.packer, record)
        if isinstance(self.goal, int) and self.goal < (least := overheads.uniform(BITS[0])):
            raise HdccError(
                f"--size is {self.goal:,} bytes, and {self.packer.about['model']} needs at least "
                f"{in_megabytes(least)}, at {BITS[0]:g} bits for every weight"
            )
        return overheads

    def run(
        self,
        work: Path | None = None,
        text: OwnText | None = None,
        note: Callable[[str], None] = lambda _: None,
    ) -> Compiled:
        """The folder `work` keeps what is done, for a later call to resume from or to share."""
        record: dict[str, Any] = {"fitting": text.record} if text else {}
        overheads = self._overheads(record) if text else self.overheads
        cache = self.cache_in(work)
        fitted, validation = self._passages(cache, text)
        note("Sensitivity: what an error costs in each row")
        sensitivities = RowSensitivities(self.native, fitted[: self.probed], fitted.size, cache)
        packer = replace(self.packer, scratch=work)
        search = PlanSearch(packer, sensitivities, overheads, fitted, validation, self.meshes, note)
        best = search.smallest(goal) if isinstance(goal := self.goal, Gate) else search.within(goal)

        record["precision"] = _precision(best.allocation, overheads) | {
            "cache_bits": best.cache_bits
        }
        record["windows"] = [
            [m.first, m.last] for m in best.allocation.meshes if m.replaces == "window"
        ]
        record["probes"] = search.reference.record(best.distance, fitted.size)
        compiled = packer.finish(best.stages, record, validation)
        if compiled.size > (best.allocation.size if isinstance(goal, Gate) else goal):
            raise HdccError("the model is larger than its plan, which is a fault in hdcc")
        return replace(compiled, report=compiled.report | {"attempts": search.attempts})

    def cache_in(self, work: Path | None) -> DiskCache:
        storage = Scratch() if work is None else Folder(work)
        return DiskCache(storage).made_from(self.native.checkpoint.identity(), self.packer.about)

    def _passages(self, cache: DiskCache, text: OwnText | None) -> tuple[Ids, Ids]:
        """The passages to fit on, in a random order, and those to validate on."""
        own = [text.fitted] if text else []
        count = self.written_beside(text) if text else self.fitted
        if wanted := count + (0 if text else self.validated):
            origin = cache.made_from(wanted, self.length, self._seed)
            written = origin.once("text", lambda: self._write(wanted))["ids"]
            own.append(written[:count])
        fitted = np.random.default_rng(self._seed).permutation(np.vstack(own))
        return fitted, text.validation if text else written[count:]

    def _write(self, count: int) -> Arrays:
        prompts = self.packer.prompts(FITTING, self._seed)
        length = min(self.length + LATEST_START, self.native.architecture.context)
        rows = written_by(first_draft(self.packer, prompts), prompts, count, length, self._seed)
        shared = sum(1 for _ in takewhile(_alike, zip(*prompts, strict=False)))
        lost = np.random.default_rng(self._seed).integers(length - self.length + 1, size=count)
        lost[::2] = 0
        columns = np.arange(self.length)
        return {"ids": np.take_along_axis(rows, columns + np.outer(lost, columns >= shared), 1)}


def _alike(tokens: tuple[int, ...]) -> bool:
    """Whether every prompt has the same token here, as they do where a tokenizer adds a BOS."""
    return len(set(tokens)) == 1


def _precision(plan: Allocation, overheads: Overheads) -> dict[str, Any]:
    """For the record: each matrix's runs of rows, as pairs of their bits and their number."""
    rows = {}
    for which, bits in plan.bits.items():
        if which.block is None:
            rows[str(which)] = [
                [in_bits(int(2 * bits[own.start])), own.stop - own.start] for own in slices_of(bits)
            ]
        else:
            halves, counts = np.unique((2 * bits).astype(int), return_counts=True)
            pairs = zip(halves.tolist(), counts.tolist(), strict=True)
            rows[str(which)] = [[in_bits(own), count] for own, count in pairs]
    planes = {which: int(bits.sum() * plan.widths[which]) for which, bits in plan.bits.items()}
    weights = {which: math.prod(shape) for which, shape in overheads.shapes.items()}
    windows = {
        n: range(m.first, m.last + 1) for m in plan.meshes for n in range(m.first, m.last + 1)
    }

    def mean(blocks: Collection[int | None]) -> float:
        """The bits spent on these blocks, for each weight that they have natively."""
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
