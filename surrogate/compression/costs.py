"""What a compression will take, from the amounts of work and this machine's measured rates."""

import math
from typing import Any

from ...compiler.sizing.pipeline import PREDICTING_TOKENS
from ..evaluation import Protocol
from ..fitting.costs import WEIGHTS_PER_BYTE, Rates, Shape, Work
from ..hosts.interface import SMALL_MODEL
from .request import Amounts, Request
from .selection import blocks_in

TIMED_STEPS, DECODING_COST = 400, 64
"""An evaluation decodes about so many steps, and each costs as much as so many tokens at once."""
COMPARING_COST = 4_000
"""Predicting the size that has the same KL: float64 multiply-adds for each byte of weights."""
GUESSED_SHARE = 8
"""With a KL limit, the estimate assumes that one block in so many is replaced."""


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
    work = Work(shape, rates)

    def scoring(rows: float, passages: int) -> float:
        return rows * work.scoring(passages * tokens, passages * protocol.positions, suffix)

    long_tokens = protocol.long_tokens if protocol.slices else 0
    reply_steps = 2 * protocol.reply_tokens if amounts.replies and protocol.replies else 0
    sets = 0 if request.blocks else depth + amounts.sets * (count - 1)
    stages = {
        "writing": work.writing(amounts.written * tokens),
        "selecting": scanned * depth * rates.block * 1.5
        + min(sets, depth + 2 * count) * work.regression(scanned)
        + scoring(sets, amounts.compared),
        "fitting": train * (depth + suffix) * rates.block * 0.9
        + windows * work.starting(train, suffix)
        + work.copying(train, count)
        + work.endpoints(request.recipe(d, 1).endpoint_steps_for(train), mesh_weights, windows),
        "tuning": work.tuning(request.tuning.steps, suffix, mesh_weights)
        + scoring(8, amounts.validation),
        "evaluating": 3 * scoring(windows + 4, protocol.passages)
        + work.writing(protocol.passages * tokens)
        + 3 * long_tokens * (depth * rates.block + rates.head)
        + (TIMED_STEPS + reply_steps) * DECODING_COST * depth * rates.block,
        "comparing": COMPARING_COST * shape.weight_bytes * rates.solve,
    }
    boundaries = 2 * windows * (train + amounts.validation * tokens) + (depth + 1) * scanned
    predicting = depth * (8 * PREDICTING_TOKENS * d + 40 * d * d)
    # A small model is evaluated in float32.
    widened = 2.7 if shape.weight_bytes <= 2 * SMALL_MODEL else 1
    weights = widened * shape.weight_bytes
    return {
        "blocks": count,
        "seconds": sum(stages.values()),
        "stages": stages,
        "memory_bytes": round(weights + work.training_bytes(mesh_weights, suffix)),
        "disk_bytes": round(
            4 * d * boundaries + predicting + 60 * mesh_weights + shape.weight_bytes
        ),
    }


def gate_in_words(expected: dict[str, Any]) -> str:
    return "Gate: KL at most {kl:g}, agreement at least {agreement:.2%}".format(**expected["gate"])
