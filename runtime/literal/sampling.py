"""Picking a token, as docs/spec/sampling.md reads."""

import numpy as np

from ..feeds import Sampling
from ..format.ir import Integers
from .curves import HALVING_BITS, power, shifted_down

LOG2_E = 6196328019
"""In units of 2^-32."""
WORD = (1 << 64) - 1


def sample(logits: Integers, sampling: Sampling, position: int) -> int:
    """`logits` are Q24."""
    logits = np.clip(logits, -(1 << 61), 1 << 61)
    if not sampling.temperature:
        return int(logits.argmax())
    below = np.minimum(logits.max() - logits, 1 << 38)
    order = np.argsort(below, kind="stable")[: sampling.top_k or None]
    distances = (below[order] >> 8) * (LOG2_E // sampling.temperature) >> 20
    sums = np.cumsum(shifted_down(power(distances) << 4, distances >> HALVING_BITS))
    if 0 < sampling.top_p < 1 << 16:
        sums = sums[: np.searchsorted(sums, (sums[-1] >> 8) * sampling.top_p >> 8) + 1]
    drawn = split_mix(sampling.seed, position + 1) % int(sums[-1])
    return int(order[np.searchsorted(sums, drawn + 1)])


def split_mix(seed: int, index: int) -> int:
    """Output number `index` of SplitMix64, from 1."""
    z = (seed + index * 0x9E3779B97F4A7C15) & WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB & WORD
    return z ^ z >> 31
