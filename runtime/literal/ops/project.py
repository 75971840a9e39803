"""`project`: an operand times a matrix of weights, plus an addend."""

import numpy as np

from ...format.ir import Integers, Operation
from ..arithmetic import (
    bit_length,
    scale,
    trim,
)
from ..jit import jit
from ..planes import accumulate, count_planes, operand_planes, weight_planes
from ..step import Step, Tables


def prepare(op: Operation, tables: Tables) -> None:
    tables["planes"] = weight_planes(op.tables["planes"])


def run(step: Step) -> Integers:
    operand, weights = step.operands[step.op.arguments[0]], step.tables["planes"]
    sums = _sums(np.ascontiguousarray(operand.elements), operand.bits, weights)
    if step.notes_counts:
        counts = np.zeros((len(sums), step.op.width, operand.most_bits, len(weights)), np.int64)
        for token, (elements, bits) in enumerate(zip(operand.elements, operand.bits, strict=True)):
            counts[token, :, :bits] = count_planes(operand_planes(elements, bits), weights)
        axes, size = ("row", "operand plane", "weight plane"), operand.elements.shape[1]
        step.note("counts", counts, axes, size.bit_length(), signed=False)
    step.note("sums", sums, ("row",), 48)
    multipliers, exponents = step.tables["multipliers"], step.tables["exponents"]
    return _rescaled(sums, operand.steps, multipliers, exponents, step.given[1])


@jit
def _sums(elements: Integers, bits: Integers, weights: Integers) -> Integers:
    sums = np.empty((len(elements), weights.shape[2]), np.int64)
    for token in range(len(elements)):
        sums[token] = accumulate(operand_planes(elements[token], bits[token]), weights)
    return sums


@jit
def _rescaled(
    sums: Integers, steps: Integers, multipliers: Integers, exponents: Integers, addend: Integers
) -> Integers:
    result = np.empty_like(sums)
    for token in range(len(sums)):
        shift = max(bit_length(steps[token]) - 8, 0)  # a step has at most 8 significant bits
        for row in range(sums.shape[1]):
            multiplier = multipliers[row] * (steps[token] >> shift)
            product = scale(sums[token, row], multiplier, shift + exponents[row])
            result[token, row] = trim(product + addend[token, row])
    return result
