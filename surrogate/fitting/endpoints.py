"""Endpoint error: measuring it, and training on it. No block of the model runs."""

from typing import Any

import numpy as np

from ...compiler import Mesh
from ...compiler.graph.arrays import ArrayOps
from ...compiler.graph.ops import Array
from ...compiler.mesh.features import FORMS
from ..linear.gram import Floats
from ..linear.reduced_rank import token_weights
from .descent import Schedule, batch_at, descend
from .learner import Latent, Learner
from .store import Activations, Store

BATCH_TOKENS = 2048
STRETCH = 64
"""A batch is stretches of this length from many passages, since a few whole ones vary too little.
A stretch starts with empty memories, and its first token counts for nothing."""


def endpoint_squares(mesh: Mesh, text: Activations, scored: int | None = None) -> Floats:
    """The squared error and the squared update, of the last `scored` positions. Shards add."""
    sums, kept = np.zeros(2), slice(-(scored or 0), None)
    weights = {key: w.astype(np.float32) for key, w in mesh.weights.items()}
    for x, update in text.stream():
        guess = FORMS[mesh.features].update(ArrayOps(), weights, x / mesh.scale)
        error = update - guess * mesh.scale
        sums += [np.square(values[:, kept], dtype=float).sum() for values in (error, update)]
    return sums


def endpoint_error(mesh: Mesh, text: Activations, scored: int | None = None) -> float | None:
    """The norm of `y^ - y` over the norm of `y - x`. None if the window changes nothing."""
    error, update = endpoint_squares(mesh, text, scored)
    return float(np.sqrt(error / update)) if update else None


def train_on_endpoints(
    learner: Learner,
    train: Activations,
    metric: Floats,
    schedule: Schedule,
    store: Store,
    seed: int,
) -> dict[str, Any]:
    """Minimise `|(y^ - y) @ metric|^2`, in place."""
    host = learner.host
    weighing = host.for_products(host.array(metric))
    tokens = min(STRETCH, int(train.passages.lengths.min()))
    passages, starts = train.passages.stretches(tokens)

    def loss(step: int, latent: Latent) -> Array:
        batch = batch_at(step, BATCH_TOKENS // tokens, len(starts), [seed, 2, schedule.steps])
        x, update = train.read(passages[batch].tolist(), tokens, starts[batch].tolist())
        update -= x
        guess = learner.update(learner.weights(latent), host.array(x), fast=True)
        error = (guess - host.for_products(host.array(update))) @ weighing
        return ((error * error).mean(-1) * host.array(token_weights(update))).mean()

    checkpoints = store.checkpoints(
        "endpoints", learner.mesh().digest(), train.key, vars(schedule), seed
    )
    learner.latent, report = descend(
        host, learner.latent, loss, schedule, checkpoints, "Training on endpoints"
    )
    return report
