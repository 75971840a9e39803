"""`rms_norm`: RMSNorm of each group of channels, or LayerNorm if centred, with no gain or bias."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import (
    bit_length,
    peak_of,
    root_mean_square,
    round_divide,
    round_shift,
    scale,
    trim,
    trimmed,
)
from ..jit import jit
from ..step import Step


def run(step: Step) -> Integers:
    given = step.op.parameters
    groups = trimmed(step.given[0]).reshape(-1, given["group"])
    if given["centred"]:
        groups = trimmed(groups - _means(groups))
    return rms_normalised(groups, given["epsilon_root"]).reshape(-1, step.op.width)


@jit
def _means(groups: Integers) -> Integers:
    means = np.empty((len(groups), 1), np.int64)
    for index in range(len(groups)):
        exponent, total = bit_length(peak_of(groups[index])) - 16, 0
        for value in groups[index]:
            total += round_shift(value, exponent)
        means[index, 0] = round_shift(trim(round_divide(total << 8, groups.shape[1])), 8 - exponent)
    return means


@jit
def root_of(group: Integers, epsilon_root: int) -> tuple[int, int]:
    """The specification's `root` and `e`."""
    exponent = bit_length(max(peak_of(group), epsilon_root)) - 12
    added = round_shift(epsilon_root, exponent - 11)
    return root_mean_square(group, exponent, added * added), exponent


@jit
def rms_normalised(groups: Integers, epsilon_root: int) -> Integers:
    result = np.empty_like(groups)
    for index in range(len(groups)):
        group = groups[index]
        root, exponent = root_of(group, epsilon_root)
        reciprocal = round_divide(1 << 46, root)
        for c in range(len(group)):
            result[index, c] = scale(group[c], reciprocal, -11 - exponent)
    return result
