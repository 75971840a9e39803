"""`activate`: a value times a gate that a curve takes from it; and times a second value, if any."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import SATURATION, scaled
from ..curves import curve_at
from ..step import Step

ONE = 1 << 24


def run(step: Step) -> Integers:
    a, shift = step.given[0], step.op.parameters["shift"]
    place = np.minimum(np.abs(a), (16 << shift) - (1 << shift - 20))
    gate = np.clip(curve_at(step.tables["curve"], place, shift), 0, ONE)
    result = scaled(a, np.where(a < 0, gate, ONE - gate), -24)
    for b in step.given[1:]:
        result = scaled(result, b, -24)
    return np.clip(result, -SATURATION, SATURATION)
