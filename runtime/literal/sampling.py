"""Picking a token, and log-probabilities, as docs/spec/sampling.md reads."""

from collections import Counter

import numpy as np

from ..errors import InputError
from ..feeds import (
    MASKING_BIAS,
    UNIT,
    Logits,
    LogProbabilities,
    Mask,
    Sampling,
    Tokens,
    as_mask,
    as_tokens,
)
from ..format.ir import Integers
from . import boundary
from .arithmetic import trim
from .curves import HALVING_BITS, power, shifted_down

LOG2_E, LN_2 = 6196328019, 2977044472
"""In units of 2^-32."""
MOST = 1 << 61
"""Every logit is held to this, in Q24."""
WORD = (1 << 64) - 1


def as_q24(logits: Logits) -> Integers:
    sizes = np.minimum(boundary.from_floats(logits.view(np.int32) & 0x7FFFFFFF, 0), MOST)
    return np.where(logits >= 0, sizes, -sizes)


def allowed_tokens(logits: Logits, sampling: Sampling, mask: Mask | None) -> Integers:
    allowed, tokens = logits > -np.inf, np.arange(len(logits))
    if mask is not None:
        allowed &= as_mask(mask, len(logits))[tokens // 32] >> tokens % 32 & 1 == 1
    allowed[[token for token, bias in sampling.logit_bias if bias == MASKING_BIAS]] = False
    if not allowed.any():
        raise InputError("every token is masked, so none can be sampled")
    return np.flatnonzero(allowed)


def adjusted(logits: Integers, sampling: Sampling, history: Tokens, prompt_length: int) -> Integers:
    """The logits after their biases, and then their penalties."""
    z = logits.copy()
    as_tokens([token for token, _ in sampling.logit_bias], len(z))
    for token, bias in sampling.logit_bias:
        z[token] = trim(_held(int(z[token]) + 256 * bias))
    if not sampling.penalises:
        return z
    factor, written = sampling.repetition_penalty or UNIT, Counter(history[prompt_length:].tolist())
    for token in set(as_tokens(history, len(z)).tolist()):
        own = int(z[token])
        own = _held(own * UNIT // factor if own > 0 else -(-own * factor // UNIT))
        if count := written[token]:
            own -= 256 * (sampling.presence_penalty + count * sampling.frequency_penalty)
        z[token] = trim(_held(own))
    return z


def sample(logits: Integers, allowed: Integers, sampling: Sampling, position: int) -> int:
    z = logits[allowed]
    if not sampling.temperature:
        return int(allowed[z.argmax()])
    below = _below(z)
    order = np.argsort(below, kind="stable")[: sampling.top_k or None]
    distances = _distances(below[order], sampling.temperature)
    weights = shifted_down(power(distances) << 4, distances >> HALVING_BITS)
    sums = np.cumsum(weights)
    if 0 < sampling.top_p < UNIT:
        sums = sums[: np.searchsorted(sums, (sums[-1] >> 8) * sampling.top_p >> 8) + 1]
    sums = sums[: np.count_nonzero(weights >= weights[0] * min(sampling.min_p, UNIT) >> 16)]
    drawn = split_mix(sampling.seed, position + 1) % int(sums[-1])
    return int(allowed[order[np.searchsorted(sums, drawn + 1)]])


def log_probabilities(z: Integers, token: int, top: int) -> LogProbabilities:
    as_tokens(token, len(z))
    below = _below(z)
    distances = _distances(below, UNIT)
    halvings, powers = distances >> HALVING_BITS, power(distances) << 4
    large, small = shifted_down(powers, halvings) << 12, shifted_down(powers, abs(halvings - 12))
    terms = np.where(halvings < 12, large, small)
    log_total = (log2(int(terms.sum())) - log2(int(terms.max()))) * LN_2 >> 32
    values = z - z.max() - log_total
    likeliest = np.argsort(below, kind="stable")[:top].tolist()
    return int(values[token]), [(other, int(values[other])) for other in likeliest]


def _held(z: int) -> int:
    return min(max(z, -MOST), MOST)


def _below(z: Integers) -> Integers:
    return np.asarray(np.minimum(z.max() - z, 1 << 38))


def _distances(below: Integers, temperature: int) -> Integers:
    return (below >> 8) * (LOG2_E // temperature) >> 20


def log2(n: int) -> int:
    """In Q24, for n of 2^31 or more. Each squaring gives one more bit."""
    result = n.bit_length() - 1
    x = n >> (result - 31)
    for _ in range(24):
        x = x * x >> 31
        result, x = 2 * result + (x >> 32), x >> (x >> 32)
    return result


def split_mix(seed: int, index: int) -> int:
    """Output number `index` of SplitMix64, from 1."""
    z = (seed + index * 0x9E3779B97F4A7C15) & WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB & WORD
    return z ^ z >> 31
