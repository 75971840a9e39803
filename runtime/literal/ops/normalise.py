"""`normalise`: one value over the root mean square of another."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import (
    bit_length,
    peak_of,
    root_mean_square,
    round_divide,
    scale,
    trim,
)
from ..jit import jit
from ..step import Step

NORMALISED_BITS = 40


def run(step: Step) -> Integers:
    return _normalise(*step.given)


@jit
def _normalise(a: Integers, reference: Integers) -> Integers:
    result = np.zeros_like(a)
    for token in range(len(a)):
        row = reference[token]
        peak = trim(peak_of(row))
        if not peak:
            continue
        exponent = bit_length(peak) - 12
        reciprocal = round_divide(1 << 46, root_mean_square(row, exponent, 0))
        for channel in range(a.shape[1]):
            value = scale(a[token, channel], reciprocal, -11 - exponent)
            result[token, channel] = min(max(value, -1 << NORMALISED_BITS), 1 << NORMALISED_BITS)
    return result
