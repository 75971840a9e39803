"""AdamW above the host interface, keeping the best checkpoint, and resuming where it stopped."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ...compiler.disk_cache import SECONDS_BETWEEN_SAVES, Arrays, DiskCache
from ...compiler.graph.ops import Array
from ...compiler.progress import track
from ...runtime.errors import HdccError
from ..hosts import Host
from .learner import Latent
from .store import CHECKPOINT

BETA1, BETA2 = 0.9, 0.99
WEIGHT_DECAY = 0.005
WARM_UP_SHARE, MOST_WARM_UP = 0.1, 20
CLIP_ABOVE_USUAL = 1.3
VALIDATIONS = 3
LATENTS = "latent", "mean", "square", "best"


class Arithmetic(Protocol):
    """What a step of the optimiser needs of a host."""

    xp: Any

    def numpy(self, array: Array) -> NDArray[Any]: ...
    def realise(self, *arrays: Any) -> None: ...


@dataclass(frozen=True)
class Schedule:
    """After a short warm-up, the rate falls in a straight line."""

    steps: int
    rate: float
    final_rate: float = 0.0

    def at(self, step: int) -> float:
        warm_up = min(1, (step + 1) / min(MOST_WARM_UP, WARM_UP_SHARE * self.steps))
        return warm_up * (self.rate + (self.final_rate - self.rate) * step / self.steps)


def batch_at(step: int, size: int, count: int, seed: list[int]) -> NDArray[np.int64]:
    """`size` of `count` things, for one step. Each pass has each thing once, in a new order."""
    size = min(size, count)
    passes, places = np.divmod(np.arange(step * size, (step + 1) * size), count)
    for number in np.unique(passes):
        order = np.random.default_rng([*seed, number]).permutation(count)
        places[passes == number] = order[places[passes == number]]
    return np.asarray(places)


@dataclass
class AdamState:
    latent: Latent
    mean: Latent
    square: Latent
    best: Latent
    step: int = 0
    usual_norm: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)

    def save(self, host: Host, checkpoints: DiskCache) -> None:
        arrays = {
            f"{name} {key}": host.numpy(array)
            for name in LATENTS
            for key, array in getattr(self, name).items()
        }
        history = [(seen["step"], seen["kl"]) for seen in self.history]
        progress = {"step": self.step, "usual_norm": self.usual_norm, "history": history}
        checkpoints[CHECKPOINT] = arrays | progress

    def restore(self, host: Host, saved: Arrays) -> None:
        self.step, self.usual_norm = saved["step"], saved["usual_norm"]
        self.history = [{"step": int(step), "kl": kl} for step, kl in saved["history"].tolist()]
        for name in LATENTS:
            keys = [key for key in self.latent if f"{name} {key}" in saved]
            setattr(self, name, {key: host.array(saved[f"{name} {key}"]) for key in keys})


def descend(
    host: Host,
    latent: Latent,
    loss: Callable[[int, Latent], Array],
    schedule: Schedule,
    checkpoints: DiskCache,
    description: str,
    validate: Callable[[Latent], float] | None = None,
) -> tuple[Latent, dict[str, Any]]:
    """Minimise `loss(step, latent)`. With `validate`, keep the best checkpoint, from step 0."""
    zeros = {key: host.xp.zeros_like(array) for key, array in latent.items()}
    state = AdamState(latent, zeros, zeros, {})
    if earlier := checkpoints.get(CHECKPOINT):
        state.restore(host, earlier)
    resumed, saved = state.step, time.monotonic()

    def check_progress() -> None:
        if validate:
            score = validate(state.latent)
            if not state.history or score < min(seen["kl"] for seen in state.history):
                state.best = state.latent
            if math.isfinite(score):
                state.history.append({"step": state.step, "kl": score})

    if not state.step:
        check_progress()
    checked_at = {math.ceil(schedule.steps * n / VALIDATIONS) for n in range(1, VALIDATIONS + 1)}
    for step in track(range(state.step, schedule.steps), description):
        _, gradients = host.gradient(partial(loss, step), state.latent)
        advance(host, state, gradients, schedule.at(step))
        if state.step in checked_at:
            check_progress()
        if state.step == schedule.steps or time.monotonic() - saved >= SECONDS_BETWEEN_SAVES:
            state.save(host, checkpoints)
            saved = time.monotonic()
    report: dict[str, Any] = {**vars(schedule), "resumed_at": resumed}
    if state.history:
        best = min(state.history, key=lambda seen: seen["kl"])
        report |= {"validation": state.history, "kept_step": best["step"]}
    return state.best or state.latent, report


def norm_of(host: Arithmetic, arrays: Latent) -> float:
    return math.sqrt(float(host.numpy(sum((array * array).sum() for array in arrays.values()))))


def advance(host: Arithmetic, state: AdamState, gradients: Latent, rate: float) -> None:
    norm = norm_of(host, gradients)
    if not math.isfinite(norm):
        raise HdccError(f"the gradient is not finite at step {state.step}: lower --rate")
    clipped = min(norm, CLIP_ABOVE_USUAL * state.usual_norm or norm)
    state.usual_norm = 0.9 * state.usual_norm + 0.1 * clipped if state.usual_norm else clipped
    state.step += 1
    share = clipped / norm if norm else 0.0
    stride = rate * math.sqrt(1 - BETA2**state.step) / (1 - BETA1**state.step)
    latent, mean, square = {}, {}, {}
    for key, gradient in gradients.items():
        mean[key] = BETA1 * state.mean[key] + (1 - BETA1) * share * gradient
        square[key] = BETA2 * state.square[key] + (1 - BETA2) * share**2 * gradient * gradient
        kept = state.latent[key] * (1 - rate * WEIGHT_DECAY * (gradient.ndim == 2))
        latent[key] = kept - stride * mean[key] / (host.xp.sqrt(square[key]) + 1e-15)
    host.realise(latent, mean, square)
    state.latent, state.mean, state.square = latent, mean, square
