"""`position`: the row of a stored table that the token's position names."""

from ...format.ir import Integers
from ..step import Step


def run(step: Step) -> Integers:
    return step.tables["values"][step.positions] << step.op.parameters["shift"]
