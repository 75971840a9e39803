"""`spline`: any smooth function of a value, from a stored curve for each side of zero."""

import numpy as np

from ...format.ir import Integers
from ..curves import curve_of_size
from ..step import Step


def run(step: Step) -> Integers:
    a, shift = step.given[0], step.op.parameters["shift"]
    below, above = (curve_of_size(step.tables[side], a, shift) for side in ("below", "above"))
    return np.where(a < 0, below, above)
