"""`concatenate`: values side by side."""

import numpy as np

from ...format.ir import Integers
from ..step import Step


def run(step: Step) -> Integers:
    return step.in_own_type(np.concatenate(step.given, axis=1))
