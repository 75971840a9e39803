"""`bind`: the product of two values."""

from ...format.ir import Integers
from ..arithmetic import scaled
from ..step import Step


def run(step: Step) -> Integers:
    return scaled(step.given[0], step.given[1], -24)
