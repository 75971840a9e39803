"""`attend`: causal softmax attention.

Its history is the KV cache. For each token and KV head: two exponents, with `bytes` the
multiplier of the key's step less 128, the key, and then the value.
"""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import SATURATION, inverse, scaled, split, token_exponent, trim, trimmed
from ..curves import HALVING_BITS, power, shifted_down
from ..planes import dot_products, matrix_planes
from ..step import Step
from .quantise import quantised

KEY_BITS, VALUE_BITS, WEIGHT_BITS = 13, 11, 16
SCORE_LIMIT, UNSEEN = 1 << 29, -(1 << 30)


def run(step: Step) -> Integers:
    assert step.history is not None
    tokens, heads = len(step.u), step.op.parameters["heads"]
    width, end = step.op.width // heads, step.position + tokens
    as_bytes = step.op.parameters["bytes"]
    key_bits, value_bits = (8, 8) if as_bytes else (KEY_BITS, VALUE_BITS)
    query_bits = min(16, 33 - key_bits - (width - 1).bit_length())
    q, k, v = (given.reshape(tokens, -1, width) for given in step.given[:3])
    queries, query_exponents = _rounded(q, query_bits)
    values, value_exponents = _rounded(v, value_bits)
    keys, key_exponents, *multipliers = _to_bytes(k) if as_bytes else _rounded(k, key_bits)
    entering = np.concatenate([key_exponents, value_exponents, *multipliers, keys, values], axis=2)
    step.history[step.position : end] = entering.reshape(tokens, -1)
    step.note("queries", queries, ("head", "channel"), 16)
    step.note("query_exponents", query_exponents[..., 0], ("head",), 8, signed=False)
    step.note("history", entering, ("head", "word"), 16)

    # From here on the axes are [KV head, token, query of that head, key or channel].
    cache = step.history[:end].reshape(end, keys.shape[1], -1).transpose(1, 0, 2).astype(np.int64)
    queries, query_exponents = (
        array.reshape(tokens, len(cache), heads // len(cache), -1).transpose(1, 0, 2, 3)
        for array in (queries, query_exponents)
    )
    keys, values = cache[..., -2 * width : -width], cache[..., -width:]
    factor, excess = split(step.op.parameters["factor"])
    factors = trimmed(factor * (cache[:, None, None, :, 2] + 128)) if as_bytes else factor
    exponents = query_exponents + cache[:, None, None, :, 0] + excess - 60
    dots = _products(queries, query_bits, keys, key_bits)
    scores = np.clip(scaled(dots, factors, exponents), -SCORE_LIMIT, SCORE_LIMIT)
    back = step.positions[:, None, None] - np.arange(end)
    seen = (back >= 0) & (back < (step.op.parameters["window"] or end))
    scores = np.where(seen, scores, UNSEEN)
    weights, shares, units = _softmax(scores, cache[:, None, None, :, 1])
    for sinks in step.given[3:]:
        sinks = sinks.reshape(tokens, len(cache), -1, 1).transpose(1, 0, 2, 3)
        shares += _share_of_sinks(scores.max(axis=-1, keepdims=True), sinks)
    sums = _products(weights, WEIGHT_BITS, values.transpose(0, 2, 1), value_bits)

    inverses = np.array([inverse(int(trim(total))) for total in shares.ravel().tolist()])
    reciprocals, shifts = inverses.T.reshape(2, *shares.shape)
    result = np.clip(scaled(sums, reciprocals, units + 9 - shifts), -SATURATION, SATURATION)

    def by_head(array: Integers) -> Integers:
        return array.transpose(1, 0, 2, 3).reshape(tokens, heads, -1)

    if step.notes is not None:
        later = [(0, 0), (0, 0), (0, len(step.history) - end)]
        for name, array in ("scores", scores * seen), ("weights", weights):
            step.note(name, np.pad(by_head(array), later), ("head", "key"), 32)
        step.note("shares", by_head(shares)[..., 0], ("head",), 48)
        step.note("sums", by_head(sums), ("head", "channel"), 48)
    return by_head(result).reshape(tokens, -1)


def _rounded(heads: Integers, bits: int) -> tuple[Integers, Integers]:
    peaks = np.abs(heads).max(axis=2, keepdims=True)
    exponents = np.reshape([token_exponent(peak, bits) for peak in peaks.flat], peaks.shape)
    return scaled(heads, 1, -exponents), exponents


def _to_bytes(heads: Integers) -> tuple[Integers, ...]:
    """The elements, and the exponent and the stored multiplier of each head's step."""
    rows = heads.reshape(-1, heads.shape[2])
    elements, steps = quantised(rows, np.full(len(rows), 8))
    exponents = np.array([max(step.bit_length() - 8, 0) for step in steps.tolist()])
    parts = elements, exponents, (steps >> exponents) - 128
    return tuple(part.reshape(*heads.shape[:2], -1) for part in parts)


def _products(rows: Integers, row_bits: int, matrices: Integers, bits: int) -> Integers:
    """For each KV head, the dot product of each of its rows with each row of its matrix."""
    results = []
    for own, matrix in zip(rows, matrices, strict=True):
        flat = own.reshape(-1, own.shape[-1])
        sums = dot_products(flat, np.full(len(flat), row_bits), matrix_planes(matrix, bits))
        results.append(sums.reshape(*own.shape[:-1], -1))
    return np.stack(results)


def _softmax(scores: Integers, value_exponents: Integers) -> tuple[Integers, Integers, Integers]:
    """Each key's weight, the softmax denominator, and the exponent of the weights' unit."""
    distances = scores.max(axis=-1, keepdims=True) - scores
    halvings, powers = distances >> HALVING_BITS, power(distances)
    units = (value_exponents - halvings).max(axis=-1, keepdims=True)
    dither = 32 * (np.arange(scores.shape[-1]) % 16) + 16
    weights = (shifted_down(powers, halvings + units - value_exponents) + dither) >> 9
    return weights, shifted_down(powers, halvings).sum(axis=-1, keepdims=True), units


def _share_of_sinks(best: Integers, sinks: Integers) -> Integers:
    distances = np.maximum(best - np.clip(sinks, -SCORE_LIMIT, SCORE_LIMIT), -30 << HALVING_BITS)
    return shifted_down(power(distances) << 30, (distances >> HALVING_BITS) + 30)
