"""Fitting a window from end to end, and tuning meshes that exist."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from ...compiler import FloatProgram, Mesh, compile_mesh
from ...compiler.mesh.features import CLASSIC, FORMS
from ...compiler.mesh.placement import place
from ...runtime import HdccError
from ..hosts import Host, Window
from ..linear.reduced_rank import Regression
from ..linear.window_stats import WindowStats
from . import endpoints, outputs
from .classic import Basis, bases, fit_classic
from .first_token import FirstTokenPath, fit_first_token
from .gated import start_learner, start_regression, train_quantised
from .judging import Fitted, judge
from .learner import Learner
from .outputs import Training, train_on_outputs
from .records import fingerprint_of, recorded, with_articles, with_model
from .sizes import MeshSize, default_budget, first_token_ranks, size_within
from .store import Activations, Store
from .texts import Split

TRAINED = ("gated", "normalised")
"""The features that the default recipe fits. The others take the classic fit."""
TRAINING_TOKENS, CLASSIC_TOKENS = 1 << 18, 1 << 15
ENDPOINT_STEPS, MOST_PASSES = 2000, 16
CLASSIC_RANK = 64
MOST_EFFORT = 10_000


@dataclass(frozen=True)
class Recipe:
    """Several features or ranks make a sweep."""

    features: Sequence[str] = ("gated",)
    ranks: Sequence[int] = ()
    """By default the rank is the most that the budget allows, or 64 for a classic fit with none."""
    budget: int | None = None
    """Compiled bytes. None: one square bfloat16 matrix, or no limit for a classic fit."""
    effort: float = 1.0
    """Multiplies the default amounts of text and of training."""
    endpoint_steps: int | None = None
    steps: int | None = None
    """The steps on output KL. By default the effort decides, and a classic fit takes none."""
    training: Training = field(default_factory=Training)
    """The rest of the settings of that training."""

    def __post_init__(self) -> None:
        for name in self.features or [""]:
            if name not in FORMS:
                raise HdccError(f"there are no features {name!r}: choose from {', '.join(FORMS)}")
        if not 0 < self.effort <= MOST_EFFORT:
            raise HdccError(
                f"--effort must be a number above zero, up to {MOST_EFFORT:,}, not {self.effort}"
            )
        if any(n is not None and n < 0 for n in (self.steps, self.endpoint_steps)):
            raise HdccError("a number of steps cannot be negative")

    def wanted_tokens(self, tuning: bool = False) -> int:
        """How much training text to draw, unless the caller knows better."""
        if not tuning and set(self.features) & set(TRAINED):
            return round(self.effort * TRAINING_TOKENS)
        steps = self.training_for(tuning).steps
        return max(
            round(self.effort * CLASSIC_TOKENS), min(outputs.BATCH_TOKENS * steps, TRAINING_TOKENS)
        )

    def endpoint_steps_for(self, tokens: int) -> int:
        """Little text gets few steps, since more would only learn it by heart."""
        usual = min(self.effort * ENDPOINT_STEPS, MOST_PASSES * tokens / endpoints.BATCH_TOKENS)
        return math.ceil(usual) if self.endpoint_steps is None else self.endpoint_steps

    def training_for(self, trained: bool) -> Training:
        usual = math.ceil(self.effort * self.training.steps) if trained else 0
        return replace(self.training, steps=usual if self.steps is None else self.steps)

    def budget_for(self, features: str, width: int) -> int | None:
        return self.budget or (default_budget(width) if features in TRAINED else None)

    def size_of(
        self, features: str, rank: int | None, blank: Mesh, first_token_rank: int = 0
    ) -> MeshSize | None:
        """The shapes and bits that fit the budget, or None for a mesh that has no matrices."""
        if features == "bias":
            return None
        if (budget := self.budget_for(features, blank.width)) is None:
            rank = rank or min(CLASSIC_RANK, blank.width)
        return size_within(features, blank, budget or 1 << 40, rank, first_token_rank)

    @property
    def candidates(self) -> list[tuple[str, int | None]]:
        ranks: Sequence[int | None] = [*self.ranks] or [None]
        return list(product(self.features, ranks))

    def check(self, host: Host, window: Window, blank: Mesh | None = None) -> None:
        """Refuse what cannot be fitted. `blank` has the record that the budget must hold too:
        by default, that of a mesh with no articles.
        """
        host.check_window(window)
        check_ranks(host, self.ranks)
        zeros = np.zeros(host.width)
        blank = blank or with_model(Mesh("bias", {"b": zeros}, 1.0), host, zeros)
        for features, rank in self.candidates:
            self.size_of(features, rank, blank)


def check_ranks(host: Host, ranks: Sequence[int]) -> None:
    for rank in ranks:
        if not 1 <= rank <= host.width:
            raise HdccError(f"a rank is from 1 to the model's width, {host.width}, not {rank}")


def fit(
    store: Store,
    split: Split,
    window: Window,
    recipe: Recipe | None = None,
    upstream: Sequence[Any] = (),
) -> Fitted:
    """Fit every candidate of the recipe. `upstream` holds programs that replace earlier windows."""
    recipe, began = recipe or Recipe(), time.monotonic()
    recipe.check(store.host, window)
    fitter = _Fitter(store, split, window, recipe, upstream)
    meshes, reports = {}, {}
    for name, plan in fitter.plans.items():
        meshes[name], reports[name] = fitter.candidate(*plan)
    return judge(store, split, window, meshes, reports, upstream, began)


def refine(
    store: Store, split: Split, mesh: Mesh, training: Training, window: Window | None = None
) -> Fitted:
    """Output-guided training of one mesh, with the report of a fit."""
    began = time.monotonic()
    window = windows_of(store.host, [mesh], window and [window])[0]
    train, samples = (store.capture(part, window) for part in (split.train, split.samples))
    known = recorded(mesh, store.host, split, samples, WindowStats.of(train.stream()))
    if mesh.precision.get("budget"):
        compile_mesh(known)  # its longer record may no longer fit: say so before training
    (trained,), report = tune(store, split, [known], training)
    meshes, reports = {mesh.features: trained}, {mesh.features: {"outputs": report}}
    return judge(store, split, window, meshes, reports, (), began)


def tune(
    store: Store,
    split: Split,
    meshes: Sequence[Mesh],
    training: Training | None = None,
    upstream: Sequence[Any] = (),
) -> tuple[list[Mesh], dict[str, Any]]:
    """Train meshes together on output KL, each on the trajectory that the earlier ones produce.

    They are given in the order of their windows, and keep their shapes and their grids.
    """
    windows = windows_of(store.host, meshes, None)
    if any(before >= after for before, after in pairwise(windows)):
        raise HdccError("give the meshes in the order of their windows")
    train, validation = (
        store.capture(p, windows[0], upstream) for p in (split.train, split.validation)
    )
    learners = [Learner(store.host, with_articles(mesh, split)) for mesh in meshes]
    report = train_on_outputs(
        learners, train, validation, split.scored, training or Training(), store, split.seed
    )
    if not report["kept_step"]:
        return [with_articles(mesh, split) for mesh in meshes], report
    return [learner.mesh() for learner in learners], report


def windows_of(
    host: Host, meshes: Sequence[Mesh], given: Sequence[Window] | None, name: str | None = None
) -> list[Window]:
    """Refuses what `attach` would."""
    if not given and not all(mesh.blocks for mesh in meshes):
        raise HdccError("the mesh does not record its blocks: give --blocks")
    place(
        [FloatProgram(mesh) for mesh in meshes],
        width=host.width,
        depth=host.depth,
        name=name or host.name,
        blocks=given,
        fingerprint=fingerprint_of(host),
    )
    return list(given or [mesh.blocks for mesh in meshes if mesh.blocks])


def blank_mesh(
    host: Host, split: Split, samples: Activations, stats: WindowStats, budget: int | None
) -> Mesh:
    """The mean update, with the whole record that a fitted mesh will have."""
    mesh = replace(stats.mean_mesh(), precision={"budget": budget} if budget else {})
    return recorded(mesh, host, split, samples, stats)


class _Plan(NamedTuple):
    features: str
    size: MeshSize | None
    first: FirstTokenPath | None


class _Fitter:
    """What the candidates for one window share."""

    def __init__(
        self, store: Store, split: Split, window: Window, recipe: Recipe, upstream: Sequence[Any]
    ) -> None:
        self.store, self.split, self.recipe = store, split, recipe
        self.window, self.upstream = window, upstream
        # The samples alone show the size of the record, so a hopeless budget is refused at once.
        samples = store.capture(split.samples, window, upstream)
        blank = blank_mesh(
            store.host, split, samples, WindowStats.of(samples.stream()), recipe.budget
        )
        recipe.check(store.host, window, blank)
        self.train = store.capture(split.train, window, upstream)
        self.validation = store.capture(split.validation, window, upstream)
        self.stats = WindowStats.of(self.train.stream())
        self.blank = blank_mesh(store.host, split, samples, self.stats, recipe.budget)
        plans = (self._plan(features, rank) for features, rank in recipe.candidates)
        self.plans = {f"{p.features}-{p.size.rank}" if p.size else p.features: p for p in plans}

    def _plan(self, features: str, rank: int | None) -> _Plan:
        size = partial(self.recipe.size_of, features, rank, self.blank)
        if features in TRAINED and (first := self._first_token):
            with suppress(HdccError):  # the budget holds the mesh only without that path
                return _Plan(features, size(first.rank), first)
        return _Plan(features, size(), None)

    @cached_property
    def _first_token(self) -> FirstTokenPath | None:
        width = self.blank.width
        if not (ranks := first_token_ranks(width, self.recipe.budget or default_budget(width))):
            return None
        about = self.store, self.split, self.window, self.upstream
        return fit_first_token(*about, self.blank.scale, ranks)

    @cached_property
    def _bases(self) -> tuple[Basis, Basis]:
        return bases(self.train, self.blank.scale)

    @cached_property
    def _regression(self) -> Regression:
        return start_regression(self.train, self.store, self.split.seed)

    def candidate(
        self, features: str, size: MeshSize | None, first: FirstTokenPath | None
    ) -> tuple[Mesh, dict[str, Any]]:
        store, seed, recipe = self.store, self.split.seed, self.recipe
        budget, texts = recipe.budget_for(features, self.blank.width), (self.train, self.validation)
        mesh = replace(self.blank, precision={"budget": budget} if budget else {})
        report: dict[str, Any] = {}
        if size and features in CLASSIC:
            mesh, report = fit_classic(mesh, features, size.rank, self._bases, *texts)
        if size and features in TRAINED:
            steps = recipe.endpoint_steps_for(self.train.passages.size)
            start = self._regression
            learner = start_learner(store, self.train, mesh, self.stats, start, size, first, seed)
            report["first_token"] = first and first.report
            report["endpoints"] = train_quantised(
                learner, self.train, start, size, steps, store, seed
            )
        else:
            learner = Learner(store.host, mesh)
        if (training := recipe.training_for(features in TRAINED)).steps:
            report["outputs"] = train_on_outputs(
                [learner], *texts, self.split.scored, training, store, seed
            )
        return learner.mesh() if training.steps or features in TRAINED else mesh, report
