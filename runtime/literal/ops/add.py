"""`add`: the sum of two values."""

from ...format.ir import Integers
from ..step import Step


def run(step: Step) -> Integers:
    a, b = map(step.in_own_type, step.given)
    return step.in_own_type(a + b)
