"""Rounds one affine map of a native block, behind a rotation.

Each channel is centred, scaled so that the operand and the weights share its unevenness, given a
random sign, and mixed with its neighbours by a Walsh-Hadamard transform. Both sides are then nearly
Gaussian, so that one step for a row of weights, and one for a token, lose little.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime.format.ir import FRACTION_BITS, Opcode, Operation, to_planes
from .calibration import floored, ordinary_rows
from .projection import RUN, RUN_TOTAL, as_steps

Singles = NDArray[np.float32]
Doubles = NDArray[np.float64]

LEAST_LEVELS, MOST_LEVELS = 6, 8
HUGE = 8.0
"""A token whose peak is this many times the usual one escapes to 16 bits."""
FIRST_ENERGY, FIRST_SHARE = 3.0, 0.3
"""Every later token attends to the first, so its error counts for this share of all the others'.
It is far larger than they are, and is scaled down to so many times their energy."""
DAMPING = 0.02
COLUMNS_AT_ONCE = 64
MOST_JOINT_COLUMNS = 1536
"""A wider matrix is rounded in parts, so that the work grows only with the number of weights."""


@dataclass(frozen=True)
class Rotation:
    """The operand is `hadamard(gains * (x - centre))`, and the weights are changed to match."""

    centre: Doubles
    gains: Doubles
    escape: int = 0
    first: Singles | None = None
    """The usual operand of a sequence's first token, where that is far larger than the others'."""

    @property
    def width(self) -> int:
        return -(-len(self.gains) >> LEAST_LEVELS) << LEAST_LEVELS

    @property
    def levels(self) -> int:
        return min((self.width & -self.width).bit_length() - 1, MOST_LEVELS)

    def operand(self, x: Singles) -> Singles:
        return self._mixed((x - self.centre.astype(np.float32)) * self.gains.astype(np.float32))

    def weights(self, weight: Singles) -> Singles:
        return self._mixed(weight / np.asarray(self.gains * 2.0**self.levels, np.float32))

    def _mixed(self, rows: Singles) -> Singles:
        if rows.shape[1] < self.width:
            rows = np.pad(rows, [(0, 0), (0, self.width - rows.shape[1])])
        matrix = _hadamard(self.levels)
        return (rows.reshape(-1, len(matrix)) @ matrix).reshape(len(rows), -1)


@cache
def _hadamard(levels: int) -> Singles:
    places = np.arange(1 << levels)
    return np.where(np.bitwise_count(places[:, None] & places) % 2, -1, 1).astype(np.float32)


def choose_rotation(
    seen: Singles, column_sizes: Doubles, spread_of_gains: float = math.inf
) -> tuple[Rotation, Singles]:
    """For inputs [sequences, tokens, channels]; also their rotated rows, each by how it counts.

    No gain is further than `spread_of_gains` times from the median.
    """
    positions = np.tile(np.arange(seen.shape[1]), len(seen))
    rows = seen.reshape(-1, seen.shape[2])
    ordinary = ordinary_rows(rows, positions, len(rows) // 100 + 1)
    usual = rows[ordinary]
    centre, spread = usual.mean(axis=0, dtype=np.float64), floored(usual.std(axis=0).astype(float))
    gains = np.sqrt(floored(column_sizes) / spread)
    gains = np.clip(gains / np.median(gains), 1 / spread_of_gains, spread_of_gains)
    gains *= np.random.default_rng(len(gains)).choice([-1, 1], len(gains))
    levels = Rotation(centre, gains).levels
    gains /= math.sqrt(np.mean((gains * spread) ** 2) * 2**levels)  # so that operands are near 1

    rotated = Rotation(centre, gains).operand(rows)
    peaks = np.abs(rotated).max(axis=1)[ordinary]
    threshold = max(HUGE * np.median(peaks), np.quantile(peaks, 0.995))
    escape = int(np.clip(math.frexp(threshold)[1] + FRACTION_BITS, 0, 62))

    first = rotated[positions == 0].mean(axis=0)
    stands_out = first @ first > FIRST_ENERGY * np.mean(rotated[ordinary] ** 2) * len(first)
    rotated[positions == 0] -= first * stands_out
    energies = np.einsum("tc,tc->t", rotated, rotated) + np.float32(1e-20)
    counts = np.where(
        ordinary, 1, np.minimum(FIRST_ENERGY * energies[ordinary].mean() / energies, 1)
    )
    counts[positions == 0] *= max(FIRST_SHARE * (seen.shape[1] - 1), 1)
    rotation = Rotation(centre, gains, escape, first if stands_out else None)
    return rotation, rotated * np.sqrt(counts, dtype=np.float32)[:, None]


def feedback_from(rotated: Singles) -> list[Singles]:
    """That of each part of the columns, in order."""
    parts = math.ceil(rotated.shape[1] / MOST_JOINT_COLUMNS)
    return [_feedback(np.ascontiguousarray(part)) for part in np.array_split(rotated, parts, 1)]


def _feedback(rotated: Singles) -> Singles:
    """How much of each column's rounding error the later columns should make up for.

    This is GPTQ's rule, from the factor M of the inputs' second moments M D M', where M is upper
    triangular with ones on its diagonal. With few tokens, the moments are trusted less.
    """
    moments = (rotated.T @ rotated).astype(np.float64)
    damping = DAMPING + 0.25 * len(moments) / len(rotated)
    moments[np.diag_indices_from(moments)] += damping * (moments.trace() / len(moments) or 1)
    factor = np.linalg.cholesky(moments[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)


class Rounded(NamedTuple):
    projection: Operation
    """Its arguments are not yet set."""
    first_error: Singles | None
    """What rounding took from the outputs of the usual first token, for its bias to put back."""


def round_weights(
    weight: Singles, rotation: Rotation, bits: int, feedback: Sequence[Singles] = ()
) -> Rounded:
    rotated = rotation.weights(weight)
    multipliers, exponents = as_steps(_best_steps(rotated, bits), round_up=bits > 6)
    steps = np.ldexp(multipliers, exponents).astype(np.float32)[:, None]
    scaled = rotated / steps
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    if not feedback:
        integers = np.clip(np.rint(scaled), low, high)
    else:
        parts = zip(np.array_split(scaled.T.copy(), len(feedback)), feedback, strict=True)
        integers = np.vstack([_round_in_turn(*part, low, high) for part in parts]).T
    tables: dict[str, NDArray[Any]] = {
        "multipliers": multipliers,
        "exponents": exponents,
        "planes": to_planes(integers, bits),
    }
    error = None if rotation.first is None else (rotated - integers * steps) @ rotation.first
    return Rounded(Operation(Opcode.PROJECT, len(rotated), (), {"bits": bits}, tables), error)


def _best_steps(weight: Singles, bits: int) -> Doubles:
    sizes = np.abs(weight)
    steps = sizes.max(axis=1) / (2 ** (bits - 1) - 1)
    if bits > 8:
        runs = sizes.reshape(len(sizes), -1, RUN).sum(axis=2)
        steps = np.maximum(steps, runs.max(axis=1) / RUN_TOTAL)
    elif bits < 7:  # With few levels, it pays to clip a row's largest weights.
        trials = steps * np.linspace(1, 0.1 * bits + 0.1, 7, dtype=np.float32)[:, None] + 1e-30
        errors = []
        for trial in trials:
            scaled = weight / trial[:, None]
            scaled -= np.clip(np.rint(scaled), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
            errors.append(np.einsum("rc,rc->r", scaled, scaled) * trial**2)
        steps = trials[np.argmin(errors, axis=0), np.arange(len(steps))]
    return np.asarray(steps, np.float64)


def _round_in_turn(columns: Singles, feedback: Singles, low: int, high: int) -> NDArray[np.int16]:
    """`columns` is [column, row], and is overwritten by the errors."""
    integers = np.empty(columns.shape, np.int16)
    for start in range(0, len(columns), COLUMNS_AT_ONCE):
        stop = start + COLUMNS_AT_ONCE
        wanted = columns[start:stop] + feedback[start:stop, :start] @ columns[:start]
        for c, own in enumerate(wanted, start):
            own += feedback[c, start:c] @ columns[start:c]
            np.minimum(np.maximum(np.rint(own, out=own), low, out=own), high, out=own)
            integers[c] = own
            columns[c] -= own
    return integers
