"""The default recipe, up to the point where output-guided training takes over."""

from typing import Any

import numpy as np

from ...compiler import Mesh
from ..linear.gram import floored
from ..linear.reduced_rank import Regression, regression_gram
from ..linear.window_stats import WindowStats, token_sizes, with_weights
from .descent import Schedule
from .endpoints import train_on_endpoints
from .first_token import FirstTokenPath
from .learner import ACTIVATION_UNIT, Learner
from .neurons import copied_gates
from .sensitivity import fisher_matrix, metric_of
from .sizes import MeshSize
from .store import Activations, Store

ENDPOINT_RATE = 0.11
COPIED_RATE_SHARE = 0.25
"""Gates copied from the model move more slowly, or the first steps would wipe them out."""
QUANTISED_SHARE = 0.25
"""The last share of the endpoint steps is quantisation-aware training."""
FISHER_TOKENS_PER_CHANNEL = 12
REGRESSION_TOKENS_PER_CHANNEL = 48


def start_regression(train: Activations, store: Store, seed: int) -> Regression:
    """Reduced-rank regression in the metric of the blocks that follow."""
    width = store.host.width
    fisher = fisher_matrix(store.host, train, FISHER_TOKENS_PER_CHANNEL * width, seed)
    gram = regression_gram(train.stream(REGRESSION_TOKENS_PER_CHANNEL * width))
    return Regression.solve(gram, metric_of(fisher))


def start_learner(
    store: Store,
    train: Activations,
    blank: Mesh,
    stats: WindowStats,
    start: Regression,
    size: MeshSize,
    first: FirstTokenPath | None,
    seed: int,
) -> Learner:
    """The regression, and gates that as yet add little to it."""
    mesh, random = start.mesh(blank, stats, size.rank), np.random.default_rng([seed, 4])
    added = {
        key: random.normal(size=shape) / np.sqrt(shape[1]) if len(shape) == 2 else np.zeros(shape)
        for key, shape in size.shapes.items()
        if key not in mesh.weights
    }
    units: dict[str, Any] = dict.fromkeys(size.shapes, ACTIVATION_UNIT)
    if added:
        added["C"] *= 0.1
        copies = copied_gates(store.host, mesh, train, start.metric, len(added["G"]))
        for key, rows in copies.items():
            added[key][: len(rows)] = rows
            units[key] = np.full((len(added[key]), 1)[: rows.ndim], ACTIVATION_UNIT)
            units[key][: len(rows)] *= COPIED_RATE_SHARE
        mesh = with_weights(mesh, "gated", **mesh.weights, **added)
    # Every weight moves in steps that change standardised inputs and weighted outputs alike.
    outputs = floored(token_sizes(np.linalg.inv(start.metric)), 1e-3) * np.sqrt(blank.width)
    outputs *= ACTIVATION_UNIT / blank.scale
    units |= {"E": ACTIVATION_UNIT / start.input_spreads, "D": outputs[:, None]}
    mesh = first.added_to(mesh) if first else mesh
    return Learner(store.host, mesh, units | {"b": outputs, "b_first": outputs})


def train_quantised(
    learner: Learner,
    train: Activations,
    start: Regression,
    size: MeshSize,
    steps: int,
    store: Store,
    seed: int,
) -> list[dict[str, Any]]:
    """Train on weighted endpoint error: in floating point, and then quantisation-aware."""
    later, rate = round(QUANTISED_SHARE * steps), QUANTISED_SHARE * ENDPOINT_RATE
    floating = Schedule(steps - later, ENDPOINT_RATE, rate)
    stages = [train_on_endpoints(learner, train, start.metric, floating, store, seed)]
    learner.quantise(size.bits)
    return [
        *stages,
        train_on_endpoints(learner, train, start.metric, Schedule(later, rate), store, seed),
    ]
