"""`input`: the rows that the program is given."""

from ...format.ir import Integers
from ..arithmetic import trimmed
from ..step import Step


def run(step: Step) -> Integers:
    return trimmed(step.u)
