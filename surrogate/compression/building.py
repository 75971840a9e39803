"""From windows to compiled meshes: each fitted behind the earlier ones, then all tuned together."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...compiler import Compiled, Mesh, compile_mesh, read_mesh
from ...compiler.mesh.placement import place
from ...runtime import HdccError, Program, load
from .. import sharding
from ..fitting import Recipe, Split, Store, fit, replacement, tune
from ..fitting.diagnosis import column_space, split_error
from ..fitting.judging import control_meshes, least_kl, validate
from ..fitting.recipes import blank_mesh
from ..fitting.store import CHECKPOINT, digest_of, opened_store
from ..hosts import Window
from ..hosts.runs import runs
from ..linear.window_stats import WindowStats
from .request import Request
from .selection import blocks_in
from .stages import Stages

Made = tuple[list[Mesh], dict[str, Any]]
Figures = dict[str, dict[str, Any]]


class _Choice(NamedTuple):
    mesh: Mesh
    compiled: Compiled


@dataclass(frozen=True)
class MeshSet:
    windows: Sequence[Window]
    meshes: list[Mesh]
    compiled: list[Compiled]
    validation: dict[str, Any]
    """The joint figures of `compiled`."""
    report: dict[str, Any]

    @property
    def programs(self) -> list[Program]:
        return _programs(self.compiled)

    @property
    def kl_bound(self) -> float:
        """The top of the validation interval. One article gives no interval."""
        return float((self.validation["kl_interval"] or [self.validation["kl"]])[-1])


class Builder:
    """Keeps each finished fit, so that neither a resumed run nor a longer set repeats it."""

    def __init__(self, store: Store, split: Split, request: Request, stages: Stages) -> None:
        self._store, self._split, self._request, self._stages = store, split, request, stages
        texts = [rows.tolist() for rows in (*split.train.chunks, split.validation.tokens)]
        self._text = digest_of(texts, split.samples.tokens.tolist(), split.describe())
        sharding.led(self._check_budget)

    def build(self, windows: Sequence[Window]) -> MeshSet:
        store, split, training = self._store, self._split, self._request.tuning
        meshes: list[Mesh] = []
        compiled: list[Compiled] = []
        fits = []
        for number, window in enumerate(windows, 1):
            note = "blocks {}-{}, window {} of {}".format(*window, number, len(windows))
            recipe = self._request.recipe(store.host.width, blocks_in([window]))
            with self._stages.during("fitting", note):
                upstream = _programs(compiled)
                work = partial(self._fit, window, recipe, upstream)
                (mesh,), report = self._once(work, repr(recipe), window, upstream)
                compiled.append(compile_mesh(mesh))
            meshes.append(mesh)
            fits.append(report)

        with self._stages.during("tuning", f"{training.steps} steps on output KL"):
            identity = repr(training), [mesh.digest() for mesh in meshes]
            work = partial(tune, store, split, meshes, training)
            tuned, tuning = self._once(work, identity, windows[0], [])
            sets = {"fitted": list(map(_Choice, meshes, compiled))}
            try:
                sets["tuned"] = [_Choice(mesh, compile_mesh(mesh)) for mesh in tuned]
            except HdccError as error:
                tuning["compile_error"] = str(error)
            kept, figures = self._judge(sets)
        report = {"validation": figures, "kept": kept, "fits": fits, "tuning": tuning}
        meshes, compiled = map(list, zip(*sets[kept], strict=True))
        return MeshSet(windows, meshes, compiled, figures[kept], report)

    def error_splits(self, built: MeshSet) -> list[dict[str, Any]]:
        """Splits each mesh's error as `diagnose` does, on the input that it really receives."""
        programs, scored, found = built.programs, slice(-self._split.scored, None), []
        for number, mesh in enumerate(built.meshes):
            window, basis = built.windows[number], column_space(mesh)
            text = self._store.capture(self._split.validation, window, programs[:number])
            parts = (
                split_error(mesh, basis, *pair, scored)
                for own in text.shares()
                for pair in own.stream()
            )
            split = sharding.total(parts).describe()
            found.append({"blocks": list(window), "error_split": {"validation": split}})
        return found

    def _check_budget(self) -> None:
        """Refuse a hopeless budget before the search. The samples show the size of the record."""
        host = self._store.host
        recipe = self._request.least_recipe(host.width)
        with opened_store(host, None) as scratch:
            samples = scratch.capture(self._split.samples, (0, 0))
            blank = blank_mesh(
                host, self._split, samples, WindowStats.of(samples.stream()), recipe.budget
            )
        recipe.check(host, (0, 0), blank)

    def _fit(self, window: Window, recipe: Recipe, upstream: list[Program]) -> Made:
        fitted = fit(self._store, self._split, window, recipe, upstream)
        if fitted.compiled is None:
            reason = fitted.report["candidates"][fitted.report["chosen"]]["compile_error"]
            raise HdccError(
                "the mesh for blocks {}-{} does not compile: {}".format(*window, reason)
            )
        shared = ("model", "text", "activations")
        return [fitted.mesh], {k: v for k, v in fitted.report.items() if k not in shared}

    def _once(
        self, work: Callable[[], Made], identity: Any, window: Window, upstream: list[Program]
    ) -> Made:
        """`work` trains on the activations of `window`, which every process helps to capture."""
        before = [program.digest for program in upstream]
        kept = self._store.checkpoints("made", self._text, identity, window, before)

        def path(number: int) -> Path:
            return self._store.folder / kept.key(f"{number}.npz")

        def make() -> None:
            meshes, report = work()
            for number, mesh in enumerate(meshes):
                mesh.save(path(number))
            kept.write(CHECKPOINT, json.dumps([len(meshes), report]).encode())

        def recall() -> Made:
            count, report = json.loads(kept.read(CHECKPOINT))
            return [read_mesh(path(number)) for number in range(count)], report

        if not sharding.led(lambda: CHECKPOINT in kept):
            for passages in (self._split.train, self._split.validation):
                self._store.capture(passages, window, upstream)
            sharding.led(make)
        return sharding.led(recall)

    def _judge(self, sets: dict[str, list[_Choice]]) -> tuple[str, Figures]:
        """Add the controls to `sets`, and name the set with the least validation KL.

        Starting from the best set, one window at a time then takes its fitted mesh or a control,
        for as long as that lowers the KL. A set which comes of that is called "mixed".
        """
        trained = list(sets)
        options = [_compiled_controls(choice.mesh) for choice in sets["fitted"]]
        sets["skip"] = [own["skip"] for own in options]
        sets["mean"] = [own.get("mean", own["skip"]) for own in options]
        figures = self._validate(sets)
        for own, choice in zip(options, sets[least_kl(figures, trained)], strict=True):
            own["fit"] = choice
        kept = least_kl(figures, ["skip", "mean", *trained])  # A tie goes to a control.
        while len(options) > 1:
            swaps = {
                f"{number} {name}": [*sets[kept][:number], choice, *sets[kept][number + 1 :]]
                for number, own in enumerate(options)
                for name, choice in own.items()
                if choice is not sets[kept][number]
            }
            tried = {kept: figures[kept]} | self._validate(swaps)
            if (best := least_kl(tried, tried)) == kept:
                break
            kept, sets["mixed"], figures["mixed"] = "mixed", swaps[best], tried[best]
        return kept, figures

    def _validate(self, sets: dict[str, list[_Choice]]) -> Figures:
        """Adjacent meshes run as one chain, as they will in the saved model."""
        host, rows = self._store.host, {}
        for name, choices in sets.items():
            programs = _programs([choice.compiled for choice in choices])
            chains = runs(place(programs, width=host.width, depth=host.depth, name=None))
            rows[name] = [replacement(host, run.program, (run.first, run.last)) for run in chains]
        return validate(host, self._split, rows)


def control_in(mesh: Mesh) -> str | None:
    """A compression fits only gated meshes, so a bias is a control, perhaps tuned since."""
    if mesh.features != "bias":
        return None
    same = (name for name, one in control_meshes(mesh).items() if one.digest() == mesh.digest())
    return next(same, "constant")


def _compiled_controls(fitted: Mesh) -> dict[str, _Choice]:
    skip, mean = control_meshes(fitted).values()
    controls = {"skip": _Choice(skip, compile_mesh(skip))}
    with suppress(HdccError):  # The mean is so small that rounding it to integers loses it.
        controls["mean"] = _Choice(mean, compile_mesh(mean))
    return controls


def _programs(compiled: Sequence[Compiled]) -> list[Program]:
    return [load(one.data) for one in compiled]
