"""`relu`: a value, or zero where it is negative."""

import numpy as np

from ...format.ir import Integers
from ..step import Step


def run(step: Step) -> Integers:
    return np.maximum(step.given[0], 0)
