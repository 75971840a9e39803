"""`prefix_mean`: the mean of a value over the tokens so far."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import (
    Words,
    round_divide,
)
from ..jit import jit
from ..step import Step


def run(step: Step) -> Integers:
    return _prefix_mean(step.given[0], step.memory, step.position)


@jit
def _prefix_mean(a: Integers, memory: Words, position: int) -> Integers:
    result = np.empty_like(a)
    for token, channel in np.ndindex(a.shape):
        before = position + token
        total = memory[0, channel] * before + memory[1, channel] + a[token, channel]
        result[token, channel] = memory[0, channel] = mean = round_divide(total, before + 1)
        memory[1, channel] = total - mean * (before + 1)
    return result
