"""`gather`: channels of a value, in any order."""

from ...format.ir import Integers
from ..step import Step


def run(step: Step) -> Integers:
    return step.given[0].take(step.tables["indices"], axis=1)
