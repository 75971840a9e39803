"""Times one block of Qwen3.5-27B's shape, with random weights, and its gated delta rule alone."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import typer

from ...compiler.graph.block_lowering import BlockTracer, Traced
from ...compiler.graph.block_ops import SILU
from ...compiler.graph.ops import Array
from ...compiler.model import decoder
from ...compiler.model.decoder import Architecture, DeltaNet, Part
from ...compiler.model.lowering import INPUT_BITS
from ...compiler.precision.rotation import Grid, Rotation, Rounded
from ...runtime import load
from ...runtime.format.artifact import Artifact, encode
from ...runtime.format.model_file import Role, Stage, encode_model

RULE = DeltaNet(heads=48, key_heads=16, key_width=128, value_width=128, taps=4)
A = Architecture(12_288, 4096, 5120, 17_408, 24, 4, 256, [RULE], SILU, 1e-6)
"""The vocabulary is just enough for a file to be allowed the states of `COPIES` blocks."""
COPIES = 16
"""Of the rule alone, so that its states come from memory, as they do in a whole model."""
PROMPT, STEPS, ROUNDS = 192, 12, 3


def _random(bits: int, name: str, weight: Array) -> tuple[Rotation, Rounded]:
    rows, width = weight.shape
    some = np.random.default_rng(0).integers(-1 << bits - 1, 1 << bits - 1, (61, width), np.int16)
    steps = np.ones(rows), np.full(rows, -bits - 8, np.int32)
    grid = Grid(np.resize(some, weight.shape), np.full(rows, bits), *steps)
    return Rotation(np.zeros(width), np.ones(width)), Rounded(grid)


def _stage(role: Role, grow: Callable[[BlockTracer], Traced], bits: int = 8) -> Stage:
    tracer = BlockTracer(A.width, partial(_random, bits), 8)
    tracer.settled(grow(tracer))
    return Stage(role, encode(Artifact(tracer.listing.operations, 0, INPUT_BITS)))


def _block(ops: BlockTracer) -> Traced:
    together = 2 * RULE.keys + RULE.values
    matrices = {
        "qkv": (together + RULE.values + 2 * RULE.heads, A.width),
        "out": (A.width, RULE.values),
        "up": (2 * A.hidden, A.width),
        "down": (A.width, A.hidden),
    }
    vectors = {"attention_norm": A.width, "mlp_norm": A.width, "convolution": together * RULE.taps}
    vectors |= {"log_rates": RULE.heads, "rate_bias": RULE.heads, "recalled_norm": RULE.value_width}
    parts = {name: Part(np.zeros(shape, np.float32)) for name, shape in matrices.items()}
    parts |= {name: Part(np.full(size, 0.5, np.float32)) for name, size in vectors.items()}
    made: Traced = decoder.block(ops, A, 0, parts, ops.input)
    return made


def _rule(ops: BlockTracer) -> Traced:
    x, keys = ops.rms_norm(ops.input, A.width, A.epsilon, False), RULE.keys
    values = ops.listing.gather(x.at, np.arange(RULE.values) % A.width)
    shares = ops.sigmoid(ops.channels(x, 0, RULE.heads))
    q, k = ops.channels(x, 0, keys), ops.channels(x, keys, 2 * keys)
    recalled = ops.delta_rule(q, k, Traced(values), shares, shares, RULE.key_heads)
    return ops.channels(recalled, 0, A.width)


def _seconds(blocks: list[Stage], threads: int) -> tuple[float, float]:
    """For each token and block, the best of some rounds: one token at a time, and in a prompt."""
    table = np.zeros((A.vocabulary, A.width), np.float32)
    stages = [
        _stage(Role.TABLE, lambda ops: ops.affine("embedding", ops.input, table, None)),
        _stage(Role.ENTRY, lambda ops: ops.rescale(ops.input, np.full(A.width, 2.0))),
        *blocks,
        _stage(Role.HEAD, lambda ops: Traced(0, order=np.arange(A.vocabulary) % A.width)),
    ]
    stream = load(encode_model(stages, A.vocabulary, A.context, {}), threads=threads).stream()

    def timed(tokens: int) -> float:
        start = time.perf_counter()
        stream(np.arange(tokens) + stream.position)
        return (time.perf_counter() - start) / tokens / len(blocks)

    prefill = min(timed(PROMPT) for _ in range(ROUNDS))
    return min(timed(1) for _ in range(STEPS)), prefill


def main(threads: int = 1, bits: int = 4) -> None:
    whole = _seconds([_stage(Role.BLOCK, _block, bits)], threads)
    alone = _seconds([_stage(Role.BLOCK, _rule)] * COPIES, threads)
    for name, block, rule in zip(("decode", "prefill"), whole, alone, strict=True):
        typer.echo(
            f"{name}: {block * 1e6:,.0f} us a token for the block, "
            f"and {rule * 1e6:,.0f} us for the rule: {rule / block:.1%}"
        )


if __name__ == "__main__":
    typer.run(main)
