"""`bind`: the product of two values."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import (
    scale,
)
from ..jit import jit
from ..step import Step


def run(step: Step) -> Integers:
    return _bind(*step.given)


@jit
def _bind(a: Integers, b: Integers) -> Integers:
    result = np.empty_like(a)
    for token in range(len(a)):
        for channel in range(a.shape[1]):
            result[token, channel] = scale(a[token, channel], b[token, channel], -24)
    return result
