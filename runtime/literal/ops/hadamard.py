"""`hadamard`: gain and centre each channel, then apply a Hadamard rotation to each block."""

import numpy as np

from ...format.ir import Integers, Operation
from ..arithmetic import scaled, trimmed
from ..step import Step, Tables


def prepare(op: Operation, tables: Tables) -> None:
    tables["centres"] = trimmed(tables["centres"][None] << op.parameters["centre_shift"])


def run(step: Step) -> Integers:
    given, a = step.op.parameters, step.given[0]
    gained = scaled(a, step.tables["gains"], -given["gain_shift"])
    x, most = np.zeros((len(a), step.op.width), np.int64), 1 << given["bits"]
    x[:, : a.shape[1]] = np.clip(trimmed(gained - step.tables["centres"]), -most, most)
    for level in range(given["levels"]):
        pairs = x.reshape(-1, 2, 1 << level)
        low, high = pairs[:, 0], pairs[:, 1]
        x = trimmed(np.concatenate([low + high, low - high], axis=1))
    return x.reshape(len(a), -1)
