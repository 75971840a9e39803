"""What a compression will take, from the amounts of work and this machine's measured rates."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.filesize import decimal

from ...compiler.sizing.pipeline import PREDICTING_TOKENS
from ..evaluation import Protocol
from ..fitting import endpoints, gated, neurons, outputs
from ..fitting.sensitivity import SHORTLIST
from ..hosts import Host
from ..hosts.interface import SMALL_MODEL
from .request import Amounts, Request
from .selection import blocks_in

PROBE_TOKENS = 512
WEIGHTS_PER_BYTE = 1.8
"""A compiled mesh holds about this many weights in each byte."""
TIMED_STEPS, DECODING_COST = 400, 64
"""An evaluation decodes about so many steps, and each costs as much as so many tokens at once."""
LIBRARY_BYTES = 1_000_000_000
COMPARING_COST = 4_000
"""Predicting the size that has the same KL: float64 multiply-adds for each byte of weights."""
GUESSED_SHARE = 8
"""With a KL limit, the estimate assumes that one block in so many is replaced."""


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


def costs(
    shape: Shape,
    rates: Rates,
    request: Request,
    amounts: Amounts,
    protocol: Protocol,
) -> dict[str, Any]:
    """Seconds for each stage, memory and disk. The factors were fitted to real runs."""
    depth, d, tokens = shape.depth, shape.width, protocol.tokens
    count = request.replace or blocks_in(request.blocks) or math.ceil(depth / GUESSED_SHARE)
    windows = len(request.blocks) or count
    suffix = depth - min((first for first, _ in request.blocks), default=(depth - count) // 3)
    train, scanned = amounts.train * tokens, 0 if request.blocks else amounts.scanned * tokens
    mesh_weights = WEIGHTS_PER_BYTE * (request.recipe(d, count).budget or 0)
    short_head = rates.head * min(1, SHORTLIST / shape.vocabulary)

    def scoring(rows: float, passages: int) -> float:
        return (
            rows * passages * (tokens * suffix * rates.block + protocol.positions * rates.head * 2)
        )

    def regression(on_tokens: float) -> float:
        return (4 * on_tokens * d**2 + 20 * d**3) * rates.solve

    writing = 2 * (depth * rates.block + rates.head)
    long_tokens = protocol.long_tokens if protocol.slices else 0
    reply_steps = 2 * protocol.reply_tokens if amounts.replies and protocol.replies else 0
    sets = 0 if request.blocks else depth + amounts.sets * (count - 1)
    fisher = min(train, gated.FISHER_TOKENS_PER_CHANNEL * d)
    copying = min(train, neurons.tokens_for(d))
    endpoint_tokens = request.recipe(d, 1).endpoint_steps_for(train) * endpoints.BATCH_TOKENS
    tuned_tokens = request.tuning.steps * outputs.BATCH_TOKENS
    stages = {
        "writing": amounts.written * tokens * writing,
        "selecting": scanned * depth * rates.block * 1.5
        + min(sets, depth + 2 * count) * regression(scanned)
        + scoring(sets, amounts.compared),
        "fitting": train * (depth + suffix) * rates.block * 0.9
        + windows * fisher * 3 * (suffix * rates.block + short_head)
        + windows * 2 * regression(min(train, gated.REGRESSION_TOKENS_PER_CHANNEL * d))
        + count * (copying * 5 * rates.block + 30 * d**3 * rates.solve)
        + endpoint_tokens * (mesh_weights + windows * d * d) * rates.product * 4,
        "tuning": tuned_tokens * (4 * suffix * rates.block + 4 * short_head)
        + tuned_tokens * mesh_weights * rates.product * 20
        + scoring(8, amounts.validation),
        "evaluating": 3 * scoring(windows + 4, protocol.passages)
        + protocol.passages * tokens * writing
        + 3 * long_tokens * (depth * rates.block + rates.head)
        + (TIMED_STEPS + reply_steps) * DECODING_COST * depth * rates.block,
        "comparing": COMPARING_COST * shape.weight_bytes * rates.solve,
    }
    boundaries = 2 * windows * (train + amounts.validation * tokens) + (depth + 1) * scanned
    training = 75 * mesh_weights + 40 * outputs.BATCH_TOKENS * d * suffix
    predicting = depth * (8 * PREDICTING_TOKENS * d + 40 * d * d)
    # A small model is evaluated in float32.
    widened = 2.7 if shape.weight_bytes <= 2 * SMALL_MODEL else 1
    weights = widened * shape.weight_bytes
    return {
        "blocks": count,
        "seconds": sum(stages.values()),
        "stages": stages,
        "memory_bytes": round(LIBRARY_BYTES + weights + training + 200 * d * d),
        "disk_bytes": round(
            4 * d * boundaries + predicting + 60 * mesh_weights + shape.weight_bytes
        ),
    }


def in_words(estimate: dict[str, Any]) -> str:
    minutes = estimate["seconds"] / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 100 else f"{math.ceil(minutes)} min"
    memory, disk = (decimal(estimate[key]) for key in ("memory_bytes", "disk_bytes"))
    return f"about {duration}, {memory} of memory and {disk} of disk"


def gate_in_words(expected: dict[str, Any]) -> str:
    return "Gate: KL at most {kl:g}, agreement at least {agreement:.2%}".format(**expected["gate"])


def _least(work: Callable[[], object]) -> float:
    """The best of three tries, or of fewer if they are slow."""
    taken: list[float] = []
    while len(taken) < 3 and sum(taken) < 2:
        began = time.perf_counter()
        work()
        taken.append(time.perf_counter() - began)
    return min(taken)
