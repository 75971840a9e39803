"""`lag`: the value that an earlier token had."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import (
    Words,
)
from ..jit import jit
from ..step import Step


def run(step: Step) -> Integers:
    return _lag(step.given[0], step.memory, step.position)


@jit
def _lag(a: Integers, ring: Words, position: int) -> Integers:
    result = np.empty_like(a)
    for token, channel in np.ndindex(a.shape):
        slot = (position + token) % len(ring)
        result[token, channel] = ring[slot, channel]
        ring[slot, channel] = a[token, channel]
    return result
