"""`constant`: the same row for every token."""

import numpy as np

from ...format.ir import Integers, Operation
from ..arithmetic import (
    trimmed,
)
from ..step import Step, Tables


def prepare(op: Operation, tables: Tables) -> None:
    tables["values"] = trimmed(tables["values"][None] << op.parameters["shift"])


def run(step: Step) -> Integers:
    return np.tile(step.tables["values"], (len(step.u), 1))
