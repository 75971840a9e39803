"""`decay`: a moving average that forgets at a fixed rate."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import (
    Words,
    round_shift,
)
from ..jit import jit
from ..step import Step


def run(step: Step) -> Integers:
    return _decay(step.given[0], step.memory, step.op.parameters["shift"])


@jit
def _decay(a: Integers, memory: Words, shift: int) -> Integers:
    result = np.empty_like(a)
    for token, channel in np.ndindex(a.shape):
        memory[0, channel] += round_shift(a[token, channel] - memory[0, channel], shift)
        result[token, channel] = memory[0, channel]
    return result
