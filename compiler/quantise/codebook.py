"""The values that a row of weights may take, and a matrix that has been rounded to them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime.format.ir import ROW_EXPONENTS
from ...runtime.format.trellis import HALF_BITS, Bytes, branch_bits
from ...runtime.literal.jit import jit
from ..graph.ops import Doubles, Singles
from .beam_search import PLACES, SearchTables

Bits = NDArray[np.number[Any]]
"""The bits of each row of a matrix. A trellis code may have a half."""

STEPS_TRIED = 16
SUMMED_COLUMNS, MOST_SUM = 32, 65536 - 16
"""Weights of over 8 bits are scaled so that the fast engine can sum so many of them in 32 bits."""
REACH, MOST_WIDENING = 120, 8
"""A trellis has few levels past the first number. For a row with outliers, its step may grow."""
TRAINED_CODES = Path(__file__).with_name("trellis_codes.json")


class TrellisCode(NamedTuple):
    levels: NDArray[np.int8]
    """[4, 16], as `project_trellis` has them. No sum of them wraps."""
    deviation: float
    """That of the normal weights which it suits best, in its own units."""
    distortion: float
    """The variance that it adds to those weights, over theirs."""

    def steps(self, weight: Singles) -> Doubles:
        squares = np.einsum("rc,rc->r", weight, weight, dtype=np.float64) / weight.shape[1]
        steps, shares = np.sqrt(squares) / self.deviation, np.geomspace(MOST_WIDENING, 1, 32)
        losses = _clipping_losses(weight, steps + 1e-30, shares, REACH)
        losses += self.distortion * (self.deviation * shares) ** 2
        return np.asarray(steps * shares[losses.argmin(axis=1)])


@dataclass(frozen=True, eq=False)
class Codebook:
    """A row takes the trellis code for its bits. If there is none, it takes evenly spaced levels:
    the signed integers of so many bits."""

    codes: Mapping[float, TrellisCode]

    def coded(self, bits: Bits) -> NDArray[np.bool_]:
        return np.isin(bits, list(self.codes))

    def steps(self, weight: Singles, bits: float) -> Doubles:
        """The best step for each row."""
        code = self.codes.get(bits)
        return _even_steps(weight, int(bits)) if code is None else code.steps(weight)

    @cached_property
    def tables(self) -> SearchTables:
        nearest = np.zeros((HALF_BITS.stop, 4, 2, PLACES, 2), "<i2")
        earlier = np.zeros((HALF_BITS.stop, 2, 16), np.float32)
        targets = (np.arange(PLACES) + 0.5 - PLACES // 2) / 2
        for bits, code in self.codes.items():
            half_bits, levels = round(2 * bits), code.levels.astype(np.int64)
            earlier[half_bits], size = levels[2:], branch_bits(half_bits)
            for odd in 0, 1:
                older_bits = size - (half_bits + odd) // 2
                for older in range(1 << older_bits):
                    branches = np.arange(older, 1 << size, 1 << older_bits)
                    own = levels[0, branches >> size - 4] + levels[1, branches & 15]
                    two = np.argsort(np.abs(targets[:, None] - own), kind="stable")[:, :2]
                    nearest[half_bits, older, odd] = (own << 8 | branches)[two]
        return SearchTables(nearest.view("<i4")[..., 0], earlier)


def _trained_codes() -> dict[float, TrellisCode]:
    return {
        own["bits"]: TrellisCode(
            np.array(own["levels"], np.int8), own["deviation"], own["distortion"]
        )
        for own in json.loads(TRAINED_CODES.read_text())
    }


EVEN_LEVELS, TRELLIS = Codebook({}), Codebook(_trained_codes())


class QuantisedMatrix(NamedTuple):
    """Each row is its integers times its step, which is `multiplier * 2^exponent`."""

    integers: NDArray[np.int16]
    bits: Bits
    multipliers: Doubles
    exponents: NDArray[np.int32]
    branches: Bytes
    """In a row that has a trellis code, what each integer is decoded from."""
    codebook: Codebook = EVEN_LEVELS

    @classmethod
    def stacked(cls, bands: Sequence["QuantisedMatrix"]) -> "QuantisedMatrix":
        *arrays, codebooks = zip(*bands, strict=True)
        return cls._make([*map(np.concatenate, arrays), codebooks[0]])

    @property
    def weights(self) -> Singles:
        steps = np.ldexp(self.multipliers, self.exponents).astype(np.float32)
        return np.asarray(self.integers * steps[:, None], np.float32)


def _even_steps(weight: Singles, bits: int) -> Doubles:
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


def nearest_even_levels(scaled: Singles, bits: Bits) -> NDArray[np.int16]:
    edges = (2.0 ** (bits - 1)).astype(np.float32)[:, None]
    rounded = np.rint(scaled)
    return np.asarray(np.clip(rounded, -edges, edges - 1, out=rounded), np.int16)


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
