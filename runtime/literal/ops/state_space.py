"""`state_space`: Mamba-2's state, which is the memory of `delta_rule` with no correction."""

from ...format.ir import Integers
from ..step import Step
from .delta_rule import through_memory


def run(step: Step) -> Integers:
    return through_memory(step, corrects=False)
