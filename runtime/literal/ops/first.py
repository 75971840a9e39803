"""`first`: one value for the first token of a sequence, and another for the rest."""

import numpy as np

from ...format.ir import Integers
from ..step import Step


def run(step: Step) -> Integers:
    rest, *first = step.given
    is_first = step.positions[:, None] == 0
    return step.in_own_type(np.where(is_first, first[0] if first else 0, rest))
