"""`delta_rule`: the gated delta rule, as in Gated DeltaNet.

Here the cells are [head, channel of the value, channel of the key], and the sizes [head, channel].
"""

import math
from collections.abc import Iterator

import numpy as np

from ...format.ir import Integers
from ..arithmetic import SATURATION, Words, scaled, trimmed
from ..boundary import as_floats, as_integers
from ..planes import dot_products, matrix_planes
from ..step import Step
from .rms_norm import rms_normalised, root_of

ONE, RUN_COLUMNS, PLANES = 1 << 24, 64, 15
MOST_ERROR, LEAST_SIZE, MOST_SIZE = 1 << 40, 1 << 24, 1 << 52
POWERS = 1 << np.arange(63)
SIGNALS = {"key_sums": 32, "changes": 64, "doublings": 8, "writes": 32, "query_sums": 32}


def run(step: Step) -> Integers:
    return through_memory(step, corrects=True)


def through_memory(step: Step, corrects: bool) -> Integers:
    """Without `corrects`, this is `state_space`."""
    tokens, heads = len(step.u), step.op.parameters["heads"]
    queries, keys = (_units(given, step.op.parameters) for given in step.given[:2])
    values, forgets, writes = (trimmed(a).reshape(tokens, heads, -1) for a in step.given[2:])
    kept, written = ONE - np.clip(forgets, 0, ONE), np.clip(writes, 0, ONE)
    if not corrects:
        query_lengths, key_lengths = (_lengths_of(x, step.op.parameters) for x in step.given[:2])
        values = scaled(values, scaled(np.clip(writes, 0, MOST_ERROR), key_lengths, -24), -24)
        written = np.full_like(written, ONE)
    state = np.concatenate(list(_runs(step.memory, heads)), axis=2)
    sizes, cells = as_integers(state[:, 0]), state[:, 1:].swapaxes(1, 2).astype(np.int64)

    results, noted = np.empty_like(values), []
    for t, key in enumerate(np.repeat(keys, heads // keys.shape[1], axis=1)):
        sizes = np.maximum(scaled(sizes, kept[t], -24), 1)
        key_sums = _read(cells, keys[t]) if corrects else np.zeros_like(sizes)
        errors = np.clip(trimmed(values[t] - scaled(key_sums, sizes, -37)), -MOST_ERROR, MOST_ERROR)
        changes = scaled(errors, written[t], -8)

        old = scaled(np.abs(cells).max(axis=2), sizes, -29)
        new = scaled(np.abs(changes), np.abs(key).max(axis=1, keepdims=True, initial=1), -18)
        doublings = _doublings(sizes, np.maximum(trimmed(old + new), LEAST_SIZE))
        sizes = (sizes << doublings + 1) >> 1
        reciprocals, shifts = _inverses(sizes)
        steps = scaled(changes, reciprocals, 11 - shifts)
        cells = (2 * cells >> doublings[..., None] + 1) + steps[..., None] * key[:, None]

        sizes, query_sums = np.minimum(sizes, MOST_SIZE), _read(cells, queries[t])
        results[t] = scaled(query_sums, sizes, -37)
        if step.notes is not None:
            noted.append((key_sums, changes, doublings, steps, query_sums))

    if not corrects:
        results = np.clip(scaled(results, query_lengths, -24), -SATURATION, SATURATION)
    state[:, 0], state[:, 1:] = as_floats(sizes), cells.swapaxes(1, 2)
    for at, run in enumerate(_runs(step.memory, heads)):
        run[...] = state[..., at * RUN_COLUMNS : (at + 1) * RUN_COLUMNS]
    step.note("queries", queries, ("head", "channel"), 16)
    step.note("keys", keys, ("head", "channel"), 16)
    for (name, bits), rows in zip(SIGNALS.items(), zip(*noted, strict=True), strict=False):
        step.note(name, np.stack(rows), ("head", "channel"), bits)
    return results.reshape(tokens, -1)


def _runs(memory: Words, heads: int) -> Iterator[Words]:
    """Views of the state's runs of columns, each for all the heads: [head, row, column]."""
    rows, by_head = len(memory), memory.reshape(heads, -1)
    for at in range(0, by_head.shape[1], rows * RUN_COLUMNS):
        yield by_head[:, at : at + rows * RUN_COLUMNS].reshape(heads, rows, -1)


def _units(given: Integers, parameters: dict[str, int]) -> Integers:
    """Each head, scaled to the length 2^13: [token, key head, channel]."""
    width = parameters["key_width"]
    heads = rms_normalised(trimmed(given).reshape(-1, width), parameters["epsilon_root"])
    return scaled(heads, math.isqrt((1 << 46) // width), -34).reshape(len(given), -1, width)


def _lengths_of(given: Integers, parameters: dict[str, int]) -> Integers:
    """The length of each head's key or query, as Q24: [token, head, 1]."""
    width, shared = parameters["key_width"], parameters["heads"] // parameters["key_heads"]
    heads = trimmed(given).reshape(-1, width)
    roots, exponents = np.array([root_of(head, parameters["epsilon_root"]) for head in heads]).T
    lengths = np.minimum(scaled(roots, math.isqrt(width << 32), exponents - 27), MOST_ERROR)
    return np.repeat(lengths.reshape(len(given), -1, 1), shared, axis=1)


def _read(cells: Integers, units: Integers) -> Integers:
    """The dot product of each column's top halves with the key or the query of its head."""
    tops, bits = (cells >> 16).reshape(len(units), -1, units.shape[1]), np.array([PLANES])
    sums = [
        dot_products(unit[None], bits, matrix_planes(own, PLANES)) + (unit.sum() >> 1)
        for unit, own in zip(units, tops, strict=True)
    ]
    return np.reshape(sums, cells.shape[:2])


def _lengths(n: Integers) -> Integers:
    return np.searchsorted(POWERS, n, side="right").astype(np.int64)


def _significands(n: Integers) -> Integers:
    return scaled(n, 1, 24 - _lengths(n))


def _doublings(sizes: Integers, needed: Integers) -> Integers:
    """The least number, from -1 up, that takes each size to what is needed."""
    short = _significands(sizes) < _significands(needed)
    return np.asarray(np.maximum(_lengths(needed) - _lengths(sizes) + short, -1))


def _inverses(sizes: Integers) -> tuple[Integers, Integers]:
    """`inverse` of each. No quotient of a power of two lies halfway between two integers."""
    return ((1 << 48) // _significands(sizes) + 1) >> 1, _lengths(sizes) + 23
