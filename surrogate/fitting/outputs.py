"""Output-guided training: KL through the frozen blocks that follow, for one window or several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compiler.graph.ops import Array
from ...runtime.errors import HdccError
from ..hosts import Host, Pass, Window
from .descent import Schedule, descend
from .gradient_check import GradientError, check_gradient
from .learner import Latent, Learner
from .mix import CHUNK_TOKENS, Numbers
from .sensitivity import Shortlist, later_logits
from .store import Activations, Store

BATCH_TOKENS = 512
LONGEST_BATCH = 1024
"""A passage that is longer than the others and than this is cut, to bound a step's memory."""
CHECK_TOKENS = 128
LOSS_SCALE = 256.0
"""Keeps small gradients from vanishing in float16. AdamW's steps do not depend on it."""
NEGLIGIBLE_KL = 1e-3
"""Below this, rounding may hide the gradient, and nothing is left to learn from it."""
LEAST_UPDATE = 1e-6
"""A share of the residual. It keeps the relative error finite for a window that adds nothing."""
ORDERS = ("shuffled", "sequential")


@dataclass(frozen=True)
class Training:
    steps: int = 256
    rate: float = 0.004
    """The first step's size, as a share of each weight's usual size."""
    endpoint_weight: float = 0.1
    """The weight of the relative squared endpoint error in the loss, where the KL has weight 1."""
    order: str = "shuffled"

    def __post_init__(self) -> None:
        if self.steps < 0:
            raise HdccError(f"--steps is a count from 0, not {self.steps}")
        if not 0 < self.rate < math.inf:
            raise HdccError(f"--rate must be a number above zero, not {self.rate}")
        if not 0 <= self.endpoint_weight < math.inf:
            raise HdccError(f"--endpoint-weight is a number from 0, not {self.endpoint_weight}")
        if self.order not in ORDERS:
            raise HdccError(f"--order is {' or '.join(ORDERS)}, not {self.order!r}")


@dataclass(frozen=True)
class _Batch:
    """Passages, and all that the native model makes of them."""

    tokens: NDArray[np.int64]
    run: Pass
    x: Array
    updates: list[Array]
    outputs: list[Array]
    final: Array


class _Joint:
    """Learners in the order of their windows, as one function of one set of numbers."""

    def __init__(self, host: Host, learners: Sequence[Learner], windows: Sequence[Window]) -> None:
        self.host, self.learners, self.windows = host, learners, windows

    def gather(self) -> Latent:
        pairs = enumerate(self.learners)
        return {f"{n} {key}": array for n, one in pairs for key, array in one.latent.items()}

    def part(self, latent: Latent, n: int) -> Latent:
        return {key: latent[f"{n} {key}"] for key in self.learners[n].latent}

    def batch(self, text: Activations, passages: Numbers, most_tokens: int | None = None) -> _Batch:
        tokens = text.passages.rows(passages)[:, :most_tokens]
        run = self.host.start(tokens)
        x, y = map(self.host.array, text.read(passages.tolist(), tokens.shape[1]))
        updates, outputs = [y - x], [y]
        for (_, before), (first, last) in pairwise(self.windows):
            entering = run.run(outputs[-1], before + 1, first)
            outputs.append(run.run(entering, first, last + 1))
            updates.append(outputs[-1] - entering)
        return _Batch(
            tokens, run, x, updates, outputs, run.run(outputs[-1], self.windows[-1][1] + 1)
        )

    def forward(self, latent: Latent, batch: _Batch, rounding: bool = True) -> tuple[Array, Array]:
        """The final states, and the windows' mean relative squared error after the first token."""
        states, start, errors = batch.x, self.windows[0][0], []
        for n, (learner, (first, last)) in enumerate(zip(self.learners, self.windows, strict=True)):
            states, start = batch.run.run(states, start, first), last + 1
            states = states + learner.update(
                learner.weights(self.part(latent, n), rounding), states
            )
            error, update = (states - batch.outputs[n])[:, 1:], batch.updates[n][:, 1:]
            least = LEAST_UPDATE**2 * (batch.outputs[n][:, 1:] ** 2).sum() + 1e-20
            errors.append((error * error).sum() / ((update * update).sum() + least))
        return batch.run.run(states, start), sum(errors) / len(errors)


def train_on_outputs(
    learners: Sequence[Learner],
    train: Activations,
    validation: Activations,
    scored: int,
    training: Training,
    store: Store,
    seed: int,
) -> dict[str, Any]:
    """Train in place, and keep the best validation KL. The activations are the first window's."""
    host, meshes = store.host, [learner.mesh() for learner in learners]
    windows = [mesh.blocks or train.window for mesh in meshes]
    joint, shortlist = _Joint(host, learners, windows), Shortlist(host, train.passages)
    longest = max(LONGEST_BATCH, int(train.passages.lengths.min()))
    steps_in_a_pass = len(train.passages.batches(BATCH_TOKENS, None))

    def loss(batch: _Batch, latent: Latent, rounding: bool = True) -> Array:
        vocabulary = shortlist.for_batch(batch.tokens)
        final, error = joint.forward(latent, batch, rounding)
        logits = (later_logits(host, states, vocabulary) for states in (batch.final, final))
        native, got = map(host.log_softmax, logits)
        return LOSS_SCALE * (host.divergence(native, got).mean() + training.endpoint_weight * error)

    def step_loss(step: int, latent: Latent) -> Array:
        passes, place = divmod(step, steps_in_a_pass)
        order = [seed, 3, passes] if training.order == "shuffled" else None
        passages = train.passages.batches(BATCH_TOKENS, order)[place]
        return loss(joint.batch(train, passages, longest), latent)

    def validate(latent: Latent) -> float:
        total = 0.0
        for passages in validation.passages.batches(CHUNK_TOKENS, None):
            batch = joint.batch(validation, passages)
            finals = batch.final, joint.forward(latent, batch)[0]
            total += summed_kl(host, *(f[:, -scored:].reshape(-1, host.width) for f in finals))
        return total / (len(validation) * scored)

    # Rounding has no true gradient to check, so the check is of the function before it.
    probe = joint.batch(train, train.passages.batches(CHECK_TOKENS, None)[0], CHECK_TOKENS)
    try:
        check = check_gradient(host, partial(loss, probe, rounding=False), joint.gather())
    except GradientError as error:
        if not validate(joint.gather()) < NEGLIGIBLE_KL:
            raise
        check, training = error.record, replace(training, steps=0)
    identity = [mesh.digest() for mesh in meshes], windows, train.key, validation.key, scored
    checkpoints = store.checkpoints("outputs", identity, vars(training), seed)
    schedule = Schedule(training.steps, training.rate)
    latent, report = descend(
        host, joint.gather(), step_loss, schedule, checkpoints, "Training on output KL", validate
    )
    for n, learner in enumerate(learners):
        learner.latent = joint.part(latent, n)
    return vars(training) | report | {"gradient_check": check}


def summed_kl(host: Host, native: Array, final: Array) -> float:
    """Over the whole vocabulary, between two sets of final states."""
    total = 0.0
    for rows in host.chunks(len(final)):
        both = host.log_probabilities(native[rows]), host.log_probabilities(final[rows])
        total += float(host.numpy(host.divergence(*both).sum()))
    return total
