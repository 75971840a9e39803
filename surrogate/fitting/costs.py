"""What a scan or a fit will take, from the amounts of work and this machine's measured rates."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from rich.filesize import decimal

from ..hosts import Host, Window
from . import descent, endpoints, first_token, gated, neurons, outputs
from .recipes import CLASSIC_RANK, TRAINED, Recipe
from .sensitivity import SHORTLIST

PROBE_TOKENS = 512
WEIGHTS_PER_BYTE = 1.8
"""A compiled mesh holds about this many weights in each byte."""
LIBRARY_BYTES = 1_000_000_000
GRADIENT_CHECK_STEPS = 2
"""The check by finite differences takes as long as so many steps of training."""
COMPILING_COST = 40_000
"""Compiling a mesh takes as long as so many float64 multiply-adds for each of its weights."""


@dataclass(frozen=True)
class Rates:
    """How many seconds each unit of work takes on this machine, as it is now."""

    block: float
    """One token passes through one block."""
    head: float
    """The head gives one position's log-probabilities."""
    product: float
    """Training does one multiply-add."""
    solve: float
    """A regression does one multiply-add in float64."""

    @classmethod
    def measure(cls, host: Host) -> "Rates":
        length = min(64, host.context or 64)
        tokens = np.arange(PROBE_TOKENS // length * length).reshape(-1, length) % host.vocabulary
        run, blocks = host.start(tokens), min(4, host.depth)
        rows = run.embedded.reshape(-1, host.width)
        positions = rows[host.chunks(len(rows))[0]]
        side = min(host.width, 1024)
        square = np.ones((side, side))
        matrix = host.array(square)
        return cls(
            _least(lambda: host.numpy(run.run(run.embedded, host.depth - blocks)))
            / (tokens.size * blocks),
            _least(lambda: host.numpy(host.log_probabilities(positions))) / len(positions),
            _least(lambda: host.numpy(host.product(matrix, matrix))) / side**3,
            _least(lambda: square @ square) / side**3,
        )


@dataclass(frozen=True)
class Shape:
    """What the costs depend on, of a model."""

    depth: int
    width: int
    vocabulary: int
    weight_bytes: int

    @classmethod
    def of(cls, host: Host) -> "Shape":
        return cls(host.depth, host.width, host.vocabulary, host.weight_bytes())


class TextSize(NamedTuple):
    """How many tokens there are of each kind."""

    train: int
    validation: int
    scored: int
    """Those of the validation tokens that are scored."""
    written: int
    """Those of the training and validation tokens that the model writes."""


@dataclass(frozen=True)
class Work:
    """The seconds that each kind of work takes. The factors were fitted to real runs.

    `suffix` is the number of blocks from a window to the model's end.
    """

    shape: Shape
    rates: Rates

    def writing(self, tokens: float) -> float:
        return tokens * 2 * (self.shape.depth * self.rates.block + self.rates.head)

    def scoring(self, tokens: float, scored: float, suffix: float) -> float:
        """For one row."""
        return tokens * suffix * self.rates.block + scored * self.rates.head * 2

    def regression(self, tokens: float) -> float:
        return (4 * tokens * self.shape.width**2 + 20 * self.shape.width**3) * self.rates.solve

    def starting(self, train: int, suffix: int) -> float:
        """The Fisher matrix of one window, and the regression in its metric."""
        fisher = min(train, gated.FISHER_TOKENS_PER_CHANNEL * self.shape.width)
        regressed = min(train, gated.REGRESSION_TOKENS_PER_CHANNEL * self.shape.width)
        backward = 3 * (suffix * self.rates.block + self._short_head)
        return fisher * backward + 2 * self.regression(regressed)

    def copying(self, train: int, blocks: int) -> float:
        """Choosing the neurons of so many blocks that the gates start as."""
        d, rates = self.shape.width, self.rates
        tokens = min(train, neurons.tokens_for(d))
        return blocks * (tokens * 5 * rates.block + 30 * d**3 * rates.solve)

    def endpoints(self, steps: int, mesh_weights: float, windows: int = 1) -> float:
        weights = mesh_weights + windows * self.shape.width**2
        return steps * endpoints.BATCH_TOKENS * weights * self.rates.product * 4

    def tuning(self, steps: float, suffix: int, mesh_weights: float) -> float:
        """Training on output KL."""
        model = 4 * (suffix * self.rates.block + self._short_head)
        return steps * outputs.BATCH_TOKENS * (model + mesh_weights * self.rates.product * 20)

    def training_bytes(self, mesh_weights: float, suffix: int) -> float:
        """The memory that fitting needs beside the model's weights."""
        d = self.shape.width
        return (
            LIBRARY_BYTES + 75 * mesh_weights + 40 * outputs.BATCH_TOKENS * d * suffix + 200 * d * d
        )

    @property
    def _short_head(self) -> float:
        return self.rates.head * min(1, SHORTLIST / self.shape.vocabulary)


def scan_costs(
    host: Host, text: TextSize, windows: Sequence[Window], ranks: Sequence[int]
) -> dict[str, Any]:
    """Seconds for each stage, memory and disk."""
    work, d, depth = Work(Shape.of(host), Rates.measure(host)), host.width, host.depth
    mesh_weights = 2 * d * sum(ranks)
    fitting = work.regression(text.train) + 2 * text.train * mesh_weights * work.rates.solve
    suffixes = [depth - last - 1 for _, last in windows] * (2 + len(ranks))
    stages = {
        "writing": work.writing(text.written),
        "capturing": text.train * depth * work.rates.block,
        "fitting": len(windows) * fitting,
        "scoring": sum(work.scoring(text.validation, text.scored, n) for n in [depth, *suffixes]),
    }
    held = host.loaded_bytes() + work.training_bytes(0, 0) + 8 * len(windows) * mesh_weights
    places = {place for first, last in windows for place in (first, last + 1)}
    return _totals(stages, held, 4 * d * len(places) * text.train)


def fit_costs(
    host: Host, text: TextSize, window: Window, recipe: Recipe, start_weights: int | None = None
) -> dict[str, Any]:
    """The same for a fit, or for training further a mesh that has `start_weights` weights."""
    work, d, (first, last) = Work(Shape.of(host), Rates.measure(host)), host.width, window
    suffix, blocks, tokens = host.depth - last - 1, last - first + 1, text.train + text.validation
    score = work.scoring(text.validation, text.scored, suffix)
    stages = {
        "writing": work.writing(text.written),
        "capturing": tokens * (last + 1) * work.rates.block,
        "fitting": 0.0,
        "tuning": 0.0,
        "scoring": work.scoring(text.validation, text.scored, host.depth) + 2 * score,
    }
    candidates = [(f in TRAINED, _weights(recipe, f, rank, d)) for f, rank in recipe.candidates]
    if start_weights is not None:
        candidates = [(True, start_weights)]
    elif any(trained for trained, _ in candidates):
        singles = min(text.train // 4, first_token.TOKENS_PER_CHANNEL * d)
        stages["fitting"] += singles * (last + 1) * work.rates.block + work.regression(singles)
        stages["fitting"] += work.starting(text.train, suffix)
    for trained, weights in candidates:
        if start_weights is None and trained:
            stages["fitting"] += work.copying(text.train, blocks)
            stages["fitting"] += work.endpoints(recipe.endpoint_steps_for(text.train), weights)
        elif start_weights is None:
            stages["fitting"] += work.regression(text.train)
        if steps := recipe.training_for(trained).steps:
            stages["tuning"] += work.tuning(steps + GRADIENT_CHECK_STEPS, suffix, weights)
            stages["tuning"] += 2 * (descent.VALIDATIONS + 1) * score
        stages["scoring"] += score + COMPILING_COST * weights * work.rates.solve
    most = max(weights for _, weights in candidates)
    held = host.loaded_bytes() + work.training_bytes(most, suffix)
    return _totals(stages, held, 8 * d * tokens + 60 * most)


def _weights(recipe: Recipe, features: str, rank: int | None, width: int) -> float:
    if budget := recipe.budget_for(features, width):
        return WEIGHTS_PER_BYTE * budget
    return 3 * width * (rank or CLASSIC_RANK)


def _totals(stages: Mapping[str, float], memory: float, disk: float) -> dict[str, Any]:
    return {
        "seconds": sum(stages.values()),
        "stages": stages,
        "memory_bytes": round(memory),
        "disk_bytes": round(disk),
    }


def in_words(estimate: dict[str, Any]) -> str:
    minutes = estimate["seconds"] / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 100 else f"{math.ceil(minutes)} min"
    memory, disk = (decimal(estimate[key]) for key in ("memory_bytes", "disk_bytes"))
    return f"about {duration}, {memory} of memory and {disk} of disk"


def _least(work: Callable[[], object]) -> float:
    """The best of three tries, or of fewer if they are slow."""
    taken: list[float] = []
    while len(taken) < 3 and sum(taken) < 2:
        began = time.perf_counter()
        work()
        taken.append(time.perf_counter() - began)
    return min(taken)
