"""`project`: an operand times a matrix of weights, plus an addend."""

import numpy as np

from ...format.ir import Integers, Operation
from ..arithmetic import (
    scaled,
    trimmed,
)
from ..planes import count_planes, dot_products, operand_planes, weight_planes
from ..step import Step, Tables


def prepare(op: Operation, tables: Tables) -> None:
    tables["planes"] = weight_planes(op.tables["planes"])


def run(step: Step) -> Integers:
    operand, weights = step.operands[step.op.arguments[0]], step.tables["planes"]
    sums = dot_products(operand.elements, operand.bits, weights)
    if step.notes_counts:
        counts = np.zeros((len(sums), step.op.width, operand.most_bits, len(weights)), np.int64)
        for token, (elements, bits) in enumerate(zip(operand.elements, operand.bits, strict=True)):
            counts[token, :, :bits] = count_planes(operand_planes(elements, bits), weights)
        axes, size = ("row", "operand plane", "weight plane"), operand.elements.shape[1]
        step.note("counts", counts, axes, size.bit_length(), signed=False)
    step.note("sums", sums, ("row",), 48)
    # A step has at most 8 significant bits, so that the multipliers stay small.
    shifts = np.array([[max(own.bit_length() - 8, 0)] for own in operand.steps.tolist()])
    multipliers = step.tables["multipliers"] * (operand.steps[:, None] >> shifts)
    return trimmed(scaled(sums, multipliers, shifts + step.tables["exponents"]) + step.given[1])
