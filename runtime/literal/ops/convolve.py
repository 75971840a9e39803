"""`convolve`: a causal depthwise convolution, over each channel's last few values.

Its state has the latest values, newest first, as float32 bit patterns.
"""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import scaled, trimmed
from ..boundary import as_floats, as_integers
from ..step import Step

MOST = 1 << 48


def run(step: Step) -> Integers:
    rows, total = len(step.memory), np.zeros_like(step.given[0])
    values = np.concatenate([as_integers(step.memory)[::-1], np.clip(step.given[0], -MOST, MOST)])
    for back, weights in enumerate(step.tables["weights"]):
        earlier = values[rows - back : len(values) - back]
        total = trimmed(total + scaled(earlier, weights, step.op.parameters["shift"] - 24))
    step.memory[...] = as_floats(values[: -rows - 1 : -1])
    return total
