"""`quantise`: round a token to 8 or 16 bits, at a step that its own peak decides."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import inverse, scaled
from ..step import QuantisedActivation, Step


def run(step: Step) -> Integers:
    a, bits, escape = step.given[0], step.op.parameters["bits"], step.op.parameters["escape"]
    peaks = np.abs(a).max(axis=1)
    escaped = (escape >= 0) & ((step.positions == 0) | (peaks >> max(escape, 0) > 0))
    widths = np.where(escaped, 16, bits)
    elements, steps = quantised(a, widths)
    step.note("bits", widths, (), 8, signed=False)
    step.note("step", steps, (), 64)
    step.set_activation(QuantisedActivation(elements, widths, steps, 16 if escape >= 0 else bits))
    return elements


def quantised(rows: Integers, bits: Integers) -> tuple[Integers, Integers]:
    """Each row's elements, and its step."""
    peaks = np.abs(rows).max(axis=1)
    steps = np.array([*map(_step, peaks.tolist(), bits.tolist())], np.int64)
    reciprocals, shifts = np.array([*map(inverse, steps.tolist())]).T[:, :, None]
    return scaled(rows, reciprocals, -shifts), steps


def _step(peak: int, bits: int) -> int:
    """The least positive integer of at most 8 significant bits that brings `peak` within range."""
    least = max(-(-peak // ((1 << bits - 1) - 1)), 1)
    unit = 1 << max(least.bit_length() - 8, 0)
    return -(-least // unit) * unit
