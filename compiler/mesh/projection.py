"""Quantises one affine map into `narrow` and `project` operations.

The bulk of a matrix can be 8 bits only if a few columns (massive input channels) and rows (outputs
that are amplified later) go round it, on side paths with more bits.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...runtime.format.ir import FRACTION_BITS, MAX_GAIN, MUTED, NO_ESCAPE, Opcode, Operation
from ..graph.listing import projection
from ..graph.ops import Singles
from ..quantise.codebook import EVEN_LEVELS, MOST_SUM, SUMMED_COLUMNS, as_steps
from ..quantise.gptq import column_factor, quantise_matrix
from ..quantise.hessian import column_parts, damped
from .calibration import Affine
from .floating import Floats

Indices = NDArray[np.intp]

SIDE_BITS = 14
"""A side path with fewer weight bits repeats, on what is left over, until it has these."""


@dataclass(frozen=True)
class Widths:
    weights: int
    activations: int


@dataclass(frozen=True)
class Precision:
    bulk: Widths
    side: Widths = Widths(16, 16)
    outliers: int = 0
    wide_rows: int = 0
    escape: bool = False
    """Whether a token far outside the calibrated range takes 16-bit activations."""
    grid_gains: tuple[int, ...] | None = None
    """Set if the weights were trained onto a grid, which these gains and whole rows define."""
    gptq: bool = False
    """Whether weights of under 8 bits are rounded by GPTQ."""


@dataclass(frozen=True)
class Term:
    """Projections of one `narrow`, each adding to the last. Their arguments are not yet set."""

    columns: Indices | None
    narrow: Operation
    projections: list[Operation]
    offset: Floats
    """What centring the activations took out of the outputs."""


@dataclass(frozen=True)
class RowGroup:
    rows: Indices
    terms: list[Term]


def quantise(affine: Affine, precision: Precision) -> list[RowGroup]:
    rows, columns = affine.weight.shape
    if precision.grid_gains is not None:
        gains = np.array(precision.grid_gains)
    else:
        gains = _balancing_gains(affine, precision.bulk)
    outliers = _largest(np.ldexp(affine.peaks, gains), precision.outliers)
    wide_rows = np.arange(0)
    if precision.wide_rows and affine.influence is not None:
        steps = np.abs(np.ldexp(affine.weight, -gains)).max(axis=1)
        wide_rows = _largest(affine.influence * steps, precision.wide_rows)
    bulk_rows, everything = np.setdiff1d(np.arange(rows), wide_rows), np.arange(columns)

    def side(some_rows: Indices, some_columns: Indices) -> Term:
        side_gains = _balancing_gains(affine, precision.side)[some_columns]
        passes = math.ceil(SIDE_BITS / precision.side.weights)
        return _term(affine, some_rows, some_columns, side_gains, precision.side, passes)

    bulk = _term(affine, bulk_rows, everything, gains, precision.bulk, 1, precision, outliers)
    parts = [RowGroup(bulk_rows, [side(bulk_rows, outliers), bulk] if outliers.size else [bulk])]
    if wide_rows.size:
        parts.insert(0, RowGroup(wide_rows, [side(wide_rows, everything)]))
    return parts


def _largest(scores: Floats, count: int) -> Indices:
    return np.sort(np.argsort(-scores, kind="stable")[:count])


def _balancing_gains(affine: Affine, widths: Widths) -> NDArray[np.int64]:
    """Powers of two that share each channel's unevenness between the activations and the weights.

    The side with fewer bits gets less of it.
    """
    fewer_bits = 0 if affine.seen is None else widths.activations - widths.weights
    share = np.clip(0.5 + fewer_bits / 12, 0, 1)
    wanted = share * np.log2(affine.column_sizes) - (1 - share) * np.log2(affine.spread)
    gains = np.rint(wanted - np.median(wanted)).astype(np.int64)
    lowest = max(gains.min(), -MAX_GAIN // 2)
    return np.asarray(np.clip(gains - lowest, 0, MAX_GAIN))


def _term(
    affine: Affine,
    rows: Indices,
    columns: Indices,
    gains: NDArray[np.int64],
    widths: Widths,
    passes: int,
    bulk: Precision | None = None,
    muted: Indices | None = None,
) -> Term:
    live = ~np.isin(columns, [] if muted is None else muted)
    whole = affine.weight.shape == (len(rows), len(columns))
    weight = affine.weight if whole else affine.weight[np.ix_(rows, columns)]

    wanted = np.ldexp(affine.centre[columns] * live, gains + FRACTION_BITS)
    shift = _least_exponent(np.abs(wanted).max(), 16)
    centres = np.rint(np.ldexp(wanted, -shift))
    centre = np.ldexp(centres, shift - gains - FRACTION_BITS)

    escape = NO_ESCAPE
    if bulk and bulk.escape and affine.seen is not None:
        peak = (np.abs(affine.seen[affine.ordinary] - centre) * np.ldexp(live * 1.0, gains)).max()
        escape = _least_exponent(peak * 2**FRACTION_BITS, 8) + 1
    narrow = Operation(
        Opcode.NARROW,
        len(columns),
        (),
        {"bits": widths.activations, "centre_shift": shift, "escape": escape},
        {"centres": centres, "gains": np.where(live, gains, MUTED)},
    )

    on_grid = bulk is not None and bulk.grid_gains is not None
    left = weight * np.ldexp(1.0 * (live | on_grid), -gains)
    projections = []
    for remaining in reversed(range(passes)):
        if widths.weights < 8 and passes == 1 and not on_grid:
            use_gptq = bulk is not None and bulk.gptq
            factors = _gptq_factors(affine, columns, live * 2.0**gains) if use_gptq else []
            bits = np.full(len(rows), widths.weights)
            matrix = quantise_matrix(left.astype(np.float32), bits, EVEN_LEVELS, factors)
            integers, _, multipliers, exponents, *_ = matrix
            integers = integers * live
        else:
            multipliers, exponents = _row_steps(left, widths.weights)
            integers = (
                _rounded(left, np.ldexp(multipliers, exponents)[:, None], widths.weights) * live
            )
        projections.append(projection(integers, widths.weights, multipliers, exponents))
        if remaining:
            left = left - integers * np.ldexp(multipliers, exponents)[:, None]
    everything = len(columns) == affine.weight.shape[1]
    return Term(None if everything else columns, narrow, projections, weight @ centre)


def _gptq_factors(affine: Affine, columns: Indices, gains: Floats) -> list[Singles]:
    """GPTQ's factors. Massive tokens count in full, as they do in the drift."""
    if affine.seen is None:
        return []
    rows = (affine.seen - affine.centre)[:, columns] * gains
    rows = (rows / (np.abs(rows).max() or 1)).astype(np.float32)
    parts = (np.ascontiguousarray(rows[:, part]) for part in column_parts(len(columns)))
    return [column_factor(damped(x.T @ x, 0.02 + 0.25 * x.shape[1] / len(x))) for x in parts]


def _least_exponent(peak: float, bits: int) -> int:
    """The least shift, from 0, that brings `peak` within a signed integer of `bits`."""
    return max(0, math.ceil(math.log2(max(peak, 1) / (2 ** (bits - 1) - 1))))


def _rounded(weight: Floats, steps: Floats, bits: int) -> NDArray[np.int16]:
    largest = 2 ** (bits - 1) - 1
    scaled = weight / steps
    return np.clip(np.rint(scaled, out=scaled), -largest, largest, out=scaled).astype(np.int16)


def _row_steps(weight: Floats, bits: int) -> tuple[Floats, NDArray[np.int32]]:
    """Each row's step, as an 8-bit multiplier and an exponent."""
    sizes = np.abs(weight)
    steps = sizes.max(axis=1) / (2 ** (bits - 1) - 1)
    if bits > 8:
        runs = np.add.reduceat(sizes, np.arange(0, weight.shape[1], SUMMED_COLUMNS), axis=1)
        steps = np.maximum(steps, runs.max(axis=1) / MOST_SUM)
    return as_steps(steps, round_up=bits > 8)
