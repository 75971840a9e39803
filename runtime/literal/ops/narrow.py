"""`narrow`: centre and gain each channel, find the token's exponent, round to 8 or 16 bits."""

import numpy as np

from ...format.ir import MUTED, Integers, Operation
from ..arithmetic import (
    peak_of,
    round_shift,
    token_exponent,
    trim,
)
from ..jit import jit
from ..step import QuantisedActivation, Step, Tables


def prepare(op: Operation, tables: Tables) -> None:
    tables["centres"] <<= op.parameters["centre_shift"]


def run(step: Step) -> Integers:
    bits, escape = step.op.parameters["bits"], step.op.parameters["escape"]
    centres, gains = step.tables["centres"], step.tables["gains"]
    rows, widths = _narrow(step.given[0], centres, gains, bits, escape)
    step.note("bits", widths, (), 8, signed=False)
    step.note("exponent", rows[:, -1], (), 8, signed=False)
    step.set_activation(
        QuantisedActivation(rows[:, :-1], widths, 1 << rows[:, -1], 16 if escape >= 0 else bits)
    )
    return rows


@jit
def _narrow(
    a: Integers, centres: Integers, gains: Integers, bits: int, escape: int
) -> tuple[Integers, Integers]:
    """The quantised activation, each row ending in its exponent; and each token's bits."""
    tokens, width = a.shape
    result, widths = np.empty((tokens, width + 1), np.int64), np.empty(tokens, np.int64)
    centred = np.empty(width, np.int64)
    for token in range(tokens):
        row, activation = a[token], result[token]
        for c in range(width):
            value = trim((trim(row[c]) << (gains[c] & 15)) - centres[c])
            centred[c] = 0 if gains[c] == MUTED else value
        peak = peak_of(centred)
        widths[token] = 16 if 0 <= escape < token_exponent(peak, bits) else bits
        activation[width] = exponent = token_exponent(peak, widths[token])
        for c in range(width):
            activation[c] = round_shift(centred[c], exponent)
    return result, widths
