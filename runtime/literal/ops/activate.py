"""`activate`: a value times a gate that a curve takes from it; and times a second value, if any."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import SATURATION, scaled
from ..curves import curve_of_size
from ..step import Step

ONE = 1 << 24


def run(step: Step) -> Integers:
    a, shift = step.given[0], step.op.parameters["shift"]
    gate = np.clip(curve_of_size(step.tables["curve"], a, shift), 0, ONE)
    result = scaled(a, np.where(a < 0, gate, ONE - gate), -24)
    for b in step.given[1:]:
        result = scaled(result, b, -24)
    return np.clip(result, -SATURATION, SATURATION)
