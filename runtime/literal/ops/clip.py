"""`clip`: a value held to a power of two, as q32."""

import numpy as np

from ...format.ir import Integers
from ..step import Step


def run(step: Step) -> Integers:
    bound = 1 << step.op.parameters["bits"]
    return np.clip(step.given[0], -bound, bound)
