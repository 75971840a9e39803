"""The values that a row of weights may take, and a matrix that has been rounded to them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...runtime.format.ir import ROW_EXPONENTS
from ...runtime.literal.jit import jit
from ..graph.ops import Doubles, Singles

Bits = NDArray[np.int64]
"""The bits of each row of a matrix."""

STEPS_TRIED = 16
SUMMED_COLUMNS, MOST_SUM = 32, 65536 - 16
"""Weights of over 8 bits are scaled so that the fast engine can sum so many of them in 32 bits."""


class QuantisedMatrix(NamedTuple):
    """Each row is its integers times its step, which is `multiplier * 2^exponent`."""

    integers: NDArray[np.int16]
    bits: Bits
    multipliers: Doubles
    exponents: NDArray[np.int32]

    @property
    def weights(self) -> Singles:
        steps = np.ldexp(self.multipliers, self.exponents).astype(np.float32)
        return np.asarray(self.integers * steps[:, None], np.float32)


RunRounder = Callable[[Singles, Singles, Singles, int, Singles], None]
"""`(weights, targets, feedback, bits, rounded)` fills `rounded` for a run of columns of one row.

`targets` are the weights with the feedback from outside the run, and may be overwritten. The error
of column i, which is its weight less its level, adds `feedback[i, j]` times itself to target j.
The function is compiled by numba, and all values are in units of the row's step.
"""


class Codebook(Protocol):
    @property
    def round_run(self) -> RunRounder: ...

    def steps(self, weight: Singles, bits: int) -> Doubles:
        """The best step for each row."""

    def nearest(self, scaled: Singles, bits: Bits) -> NDArray[np.int16]:
        """The levels for a matrix in units of its steps, with no error feedback."""


def _round_run_evenly(
    weights: Singles, targets: Singles, feedback: Singles, bits: int, rounded: Singles
) -> None:
    edge = np.float32(1 << (bits - 1))
    for column in range(len(weights)):
        rounded[column] = min(max(np.rint(targets[column]), -edge), edge - np.float32(1))
        error, shares = weights[column] - rounded[column], feedback[column]
        for other in range(len(weights)):
            targets[other] += error * shares[other]


class EvenLevels:
    """The signed integers of a row's bits."""

    round_run = staticmethod(_round_run_evenly)

    def steps(self, weight: Singles, bits: int) -> Doubles:
        sizes, high = np.abs(weight), 2 ** (bits - 1) - 1
        steps = np.asarray(sizes.max(axis=1) / high, np.float64)
        if bits > 8:
            sums = sizes.reshape(len(sizes), -1, SUMMED_COLUMNS).sum(axis=2)
            steps = np.maximum(steps, sums.max(axis=1) / MOST_SUM)
        elif bits < 8:  # With few levels, it pays to clip a row's largest weights.
            shares = np.geomspace(1, 0.12 * bits - 0.1, STEPS_TRIED)
            losses = _clipping_losses(weight, steps + 1e-30, shares, high) + shares**2 / 12
            steps *= shares[losses.argmin(axis=1)]
        return steps

    def nearest(self, scaled: Singles, bits: Bits) -> NDArray[np.int16]:
        edges = (2.0 ** (bits - 1)).astype(np.float32)[:, None]
        rounded = np.rint(scaled)
        return np.asarray(np.clip(rounded, -edges, edges - 1, out=rounded), np.int16)


EVEN_LEVELS = EvenLevels()


def as_steps(steps: Doubles, round_up: bool) -> tuple[Doubles, NDArray[np.int32]]:
    """Each step as an 8-bit multiplier and an exponent."""
    fractions, exponents = np.frexp(np.maximum(steps, 2.0 ** (ROW_EXPONENTS[0] + 7)))
    multipliers = (np.ceil if round_up else np.rint)(fractions * 256)
    carried = multipliers == 256
    exponents = np.maximum(exponents - 8 + carried, ROW_EXPONENTS[0])
    return np.where(carried, 128.0, multipliers), exponents


@jit
def _clipping_losses(weight: Singles, steps: Doubles, shares: Doubles, high: int) -> Doubles:
    """For each row and each share of its step, the mean square that clipping adds to rounding."""
    losses = np.zeros((len(weight), len(shares)))
    for row in range(len(weight)):
        for value in weight[row]:
            size, edge = abs(value) / steps[row], high + (value < 0)
            if size > (edge + 0.5) * shares[-1]:
                for n in range(len(shares)):
                    over = size - edge * shares[n]
                    if 2 * over > shares[n]:
                        losses[row, n] += (over**2 - shares[n] ** 2 / 12) / weight.shape[1]
    return losses
