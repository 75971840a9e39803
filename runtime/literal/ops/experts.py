"""`experts`: the sum of some experts' results, each times its weight, in the experts' order."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import SATURATION, scaled, trimmed
from ..step import Step


def run(step: Step) -> Integers:
    assert step.expert is not None
    (x, weights), first = step.given, step.op.parameters["first"]
    sums = np.zeros_like(x)
    for number, token in np.argwhere(weights.T).tolist():
        result = step.expert(first + number, x[token], step.position + token)
        total = trimmed(sums[token] + scaled(result, weights[token, number], -24))
        sums[token] = np.clip(total, -SATURATION, SATURATION)
    return sums
