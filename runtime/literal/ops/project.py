"""`project`: a quantised activation times a matrix of weights, plus an addend."""

import numpy as np

from ...format.ir import Integers, Operation
from ..arithmetic import (
    scaled,
    trimmed,
)
from ..planes import activation_planes, count_planes, dot_products, weight_planes
from ..step import Step, Tables


def prepare(op: Operation, tables: Tables) -> None:
    tables["planes"] = weight_planes(op.tables["planes"])


def run(step: Step) -> Integers:
    activation, weights = step.activations[step.op.arguments[0]], step.tables["planes"]
    sums = dot_products(activation.elements, activation.bits, weights)
    if step.notes_counts:
        counts = np.zeros((len(sums), step.op.width, activation.most_bits, len(weights)), np.int64)
        for token, (elements, bits) in enumerate(
            zip(activation.elements, activation.bits, strict=True)
        ):
            counts[token, :, :bits] = count_planes(activation_planes(elements, bits), weights)
        axes, size = ("row", "activation plane", "weight plane"), activation.elements.shape[1]
        step.note("counts", counts, axes, size.bit_length(), signed=False)
    step.note("sums", sums, ("row",), 48)
    # A step has at most 8 significant bits, so that the multipliers stay small.
    shifts = np.array([[max(own.bit_length() - 8, 0)] for own in activation.steps.tolist()])
    multipliers = step.tables["multipliers"] * (activation.steps[:, None] >> shifts)
    return trimmed(scaled(sums, multipliers, shifts + step.tables["exponents"]) + step.given[1])
