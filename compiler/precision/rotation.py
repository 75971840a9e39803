"""Rounds one affine map of a native block, behind a rotation.

Each channel is centred, scaled so that the operand and the weights share its unevenness, given a
random sign, and mixed with its neighbours by a Walsh-Hadamard transform. Both sides are then nearly
Gaussian, so that one step for a row of weights, and one for a token, lose little.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime.format.ir import FRACTION_BITS, ROW_EXPONENTS, Opcode, Operation, to_planes
from ...runtime.literal.jit import jit
from .calibration import floored, ordinary_rows
from .feedback import Singles as Singles
from .feedback import column_parts, factored, round_in_turn

Doubles = NDArray[np.float64]

LEAST_LEVELS, MOST_LEVELS = 6, 8
HUGE = 8.0
"""A token whose peak is this many times the usual one escapes to 16 bits."""
FIRST_ENERGY, FIRST_SHARE = 3.0, 0.3
"""Every later token attends to the first, so its error counts for this share of all the others'.
It is far larger than they are, and is scaled down to so many times their energy."""
DAMPING = 0.02
ROW_DAMPING = 0.15
STEPS_TRIED = 16
RUN, RUN_TOTAL = 32, 65536 - 16
"""Wide weights are scaled so that the fast engine can sum a run of them in 32 bits."""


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
        centre, gains = self.centre.astype(np.float32), self.gains.astype(np.float32)
        return self.mixed(np.asarray((x - centre) * gains, np.float32))

    def weights(self, weight: Singles) -> Singles:
        gains = np.asarray(self.gains * 2.0**self.levels, np.float32)
        return self.mixed(np.asarray(weight / gains, np.float32))

    def unrotated(self, weights: Singles) -> Singles:
        """The rows that `weights` made these of."""
        return self.mixed(weights)[:, : len(self.gains)] * self.gains.astype(np.float32)

    def mixed(self, rows: Singles) -> Singles:
        if rows.shape[1] < self.width:
            rows = np.pad(rows, [(0, 0), (0, self.width - rows.shape[1])])
        matrix = _hadamard(self.levels)
        return (rows.reshape(-1, len(matrix)) @ matrix).reshape(len(rows), -1)


@cache
def _hadamard(levels: int) -> Singles:
    places = np.arange(1 << levels)
    return np.where(np.bitwise_count(places[:, None] & places) % 2, -1, 1).astype(np.float32)


def ordinary_tokens(seen: Singles) -> NDArray[np.bool_]:
    """Of [sequences, tokens, channels], in one row."""
    positions = np.tile(np.arange(seen.shape[1]), len(seen))
    return ordinary_rows(seen.reshape(-1, seen.shape[2]), positions, len(positions) // 100 + 1)


def rotation_for(
    seen: Singles,
    ordinary: NDArray[np.bool_],
    column_sizes: Doubles,
    spread_of_gains: float = math.inf,
    operand_share: float = 0.5,
) -> tuple[Rotation, Singles]:
    """For inputs [sequences, tokens, channels]; also their rotated rows.

    No gain is further than `spread_of_gains` times from the median. The operand is left with
    `operand_share` of each channel's unevenness, and the weights with the rest.
    """
    rows = seen.reshape(-1, seen.shape[2])
    usual = rows[ordinary]
    centre, spread = usual.mean(axis=0, dtype=np.float64), floored(usual.std(axis=0).astype(float))
    gains = (floored(column_sizes) * spread) ** operand_share / spread
    gains = np.clip(gains / np.median(gains), 1 / spread_of_gains, spread_of_gains)
    gains *= np.random.default_rng(len(gains)).choice([-1, 1], len(gains))
    levels = Rotation(centre, gains).levels
    gains /= math.sqrt(np.mean((gains * spread) ** 2) * 2**levels)  # so that operands are near 1

    rotated = Rotation(centre, gains).operand(rows)
    peaks = np.abs(rotated).max(axis=1)[ordinary]
    threshold = max(HUGE * np.median(peaks), np.quantile(peaks, 0.995))
    escape = int(np.clip(math.frexp(threshold)[1] + FRACTION_BITS, 0, 62))
    return Rotation(centre, gains, escape), rotated


def choose_rotation(
    seen: Singles, column_sizes: Doubles, spread_of_gains: float = math.inf
) -> tuple[Rotation, Singles]:
    """As `rotation_for`, but it knows the first token, and each row is scaled by how it counts."""
    ordinary, firsts = ordinary_tokens(seen), slice(0, None, seen.shape[1])
    rotation, rotated = rotation_for(seen, ordinary, column_sizes, spread_of_gains)
    first = rotated[firsts].mean(axis=0)
    stands_out = first @ first > FIRST_ENERGY * np.mean(rotated[ordinary] ** 2) * len(first)
    rotated[firsts] -= first * stands_out
    energies = np.einsum("tc,tc->t", rotated, rotated) + np.float32(1e-20)
    counts = np.where(
        ordinary, 1, np.minimum(FIRST_ENERGY * energies[ordinary].mean() / energies, 1)
    )
    counts[firsts] *= max(FIRST_SHARE * (seen.shape[1] - 1), 1)
    rotation = replace(rotation, first=first if stands_out else None)
    return rotation, rotated * np.sqrt(counts, dtype=np.float32)[:, None]


def feedback_from(rotated: Singles) -> list[Singles]:
    """The factor of each part of the columns. With few tokens, their moments are trusted less."""
    factors = []
    for part in column_parts(rotated.shape[1]):
        own = np.ascontiguousarray(rotated[:, part])
        factors.append(factored(_damped(own.T @ own, DAMPING + 0.25 * own.shape[1] / len(own)))[0])
    return factors


def _damped(moments: NDArray[Any], share: float) -> Doubles:
    damped = moments.astype(np.float64)
    damped[np.diag_indices_from(damped)] += share * (damped.trace() / len(damped) or 1)
    return damped


class Grid(NamedTuple):
    """A rotated matrix, rounded: each row is its integers times its step."""

    integers: NDArray[np.int16]
    bits: NDArray[np.int64]
    multipliers: Doubles
    exponents: NDArray[np.int32]

    @property
    def weights(self) -> Singles:
        steps = np.ldexp(self.multipliers, self.exponents).astype(np.float32)
        return np.asarray(self.integers * steps[:, None], np.float32)


class Rounded(NamedTuple):
    grid: Grid
    first_error: Singles | None = None
    """What the outputs of the usual first token then lack, for a bias of its own to put back."""
    error: Singles | None = None
    """What those of every token lack."""

    def projections(self) -> Iterator[tuple[NDArray[np.intp], Operation]]:
        """One for the rows of each number of bits. Their arguments are not yet set."""
        for bits in np.unique(self.grid.bits).tolist():
            rows = np.flatnonzero(self.grid.bits == bits)
            tables: dict[str, NDArray[Any]] = {
                "multipliers": self.grid.multipliers[rows],
                "exponents": self.grid.exponents[rows],
                "planes": to_planes(self.grid.integers[rows], bits),
            }
            yield rows, Operation(Opcode.PROJECT, len(rows), (), {"bits": bits}, tables)


def round_weights(
    weight: Singles, rotation: Rotation, bits: int, feedback: Sequence[Singles] = ()
) -> Rounded:
    rotated = rotation.weights(weight)
    grid = onto_grid(rotated, np.full(len(rotated), bits), feedback)
    first = rotation.first
    return Rounded(grid, None if first is None else (rotated - grid.weights) @ first)


def onto_grid(
    rotated: Singles,
    bits: NDArray[np.int64],
    feedback: Sequence[Singles] = (),
    outputs: Singles | None = None,
) -> Grid:
    """Each row has its own bits. `outputs` holds the second moments of the rows' gradients."""
    best = np.empty(len(rotated))
    for own in np.unique(bits).tolist():
        best[bits == own] = _best_steps(rotated[bits == own], own)
    multipliers, exponents = as_steps(best, round_up=bool(bits.max() > 6))
    steps = np.ldexp(multipliers, exponents)
    scaled = rotated / steps.astype(np.float32)[:, None]
    highs = (2.0 ** (bits - 1) - 1).astype(np.float32)
    if not feedback:
        integers = np.clip(np.rint(scaled), -highs[:, None] - 1, highs[:, None]).astype(np.int16)
    elif outputs is None:
        integers = round_in_turn(scaled, highs, feedback)
    else:  # The costliest rows go first, so that the most others can make up for them.
        costs = outputs * np.outer(steps, steps)
        order = np.argsort(-costs.diagonal(), kind="stable")
        down, _ = factored(_damped(costs[np.ix_(order, order)], ROW_DAMPING))
        integers = round_in_turn(scaled[order], highs[order], feedback, down)[np.argsort(order)]
    return Grid(integers, bits, multipliers, exponents)


def as_steps(steps: Doubles, round_up: bool) -> tuple[Doubles, NDArray[np.int32]]:
    """Each as an 8-bit multiplier and an exponent."""
    fractions, exponents = np.frexp(np.maximum(steps, 2.0 ** (ROW_EXPONENTS[0] + 7)))
    multipliers = (np.ceil if round_up else np.rint)(fractions * 256)
    carried = multipliers == 256
    exponents = np.maximum(exponents - 8 + carried, ROW_EXPONENTS[0])
    return np.where(carried, 128.0, multipliers), exponents


def _best_steps(weight: Singles, bits: int) -> Doubles:
    sizes, high = np.abs(weight), 2 ** (bits - 1) - 1
    steps = np.asarray(sizes.max(axis=1) / high, np.float64)
    if bits > 8:
        runs = sizes.reshape(len(sizes), -1, RUN).sum(axis=2)
        steps = np.maximum(steps, runs.max(axis=1) / RUN_TOTAL)
    elif bits < 8:  # With few levels, it pays to clip a row's largest weights.
        shares = np.geomspace(1, 0.12 * bits - 0.1, STEPS_TRIED)
        losses = _clipping_losses(weight, steps + 1e-30, shares, high) + shares**2 / 12
        steps *= shares[losses.argmin(axis=1)]
    return steps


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
