"""Rounding with error feedback, in which each weight makes up for the errors of those before it.

The cost of a matrix's errors E is taken to be trace(E H E' G), where H is the Hessian of its inputs
and G is that of its outputs. With H alone this is GPTQ (arXiv 2210.17323), and with both it is YAQA
(arXiv 2505.22988). The codebook rounds each run of columns; this file carries errors between runs.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ...runtime.literal.jit import jit
from ..graph.ops import Array, Singles
from .codebook import Bits, Codebook, QuantisedMatrix, RunRounder, as_steps
from .hessian import column_parts, damped

RUN_COLUMNS, TILE_ROWS = 64, 64
OUTPUT_DAMPING = 0.15


def quantise_matrix(
    weight: Singles,
    bits: Bits,
    codebook: Codebook,
    factors: Sequence[Singles] = (),
    output_hessian: Singles | None = None,
) -> QuantisedMatrix:
    """Round to the nearest levels; or by GPTQ, given the `ldl` factor of each of the
    `column_parts`; or by YAQA, given the Hessian of the outputs too."""
    best = np.empty(len(weight))
    for own in np.unique(bits).tolist():
        best[bits == own] = codebook.steps(weight[bits == own], own)
    multipliers, exponents = as_steps(best, round_up=bool(bits.max() > 6))
    steps = np.ldexp(multipliers, exponents)
    scaled = np.asarray(weight / steps[:, None].astype(np.float32), np.float32)
    if not factors:
        return QuantisedMatrix(codebook.nearest(scaled, bits), bits, multipliers, exponents)

    order: Array = slice(None)
    integers, row_factor = np.empty(weight.shape, np.int16), None
    if output_hessian is not None:
        # The costliest rows go first, so that the most others can make up for them.
        costs = output_hessian * np.outer(steps, steps)
        order = np.argsort(-costs.diagonal(), kind="stable")
        row_factor, _ = ldl(damped(costs[np.ix_(order, order)], OUTPUT_DAMPING))
    for part, factor in zip(column_parts(weight.shape[1]), factors, strict=True):
        integers[order, part] = ldlq(scaled[order, part], bits[order], codebook, factor, row_factor)
    return QuantisedMatrix(integers, bits, multipliers, exponents)


def ldl(hessian: Array) -> tuple[Singles, float]:
    """Factor a Hessian as U D U', where U is upper triangular with ones on its diagonal.

    Gives U, whose entry [i, j] is how much of the error of i that j makes up for; and the sum of
    D, which is what rounding errors of unit variance then cost.
    """
    factor = np.linalg.cholesky(hessian[::-1, ::-1].astype(np.float64))[::-1, ::-1]
    diagonal = factor.diagonal()
    return np.ascontiguousarray(factor / diagonal, np.float32), float(diagonal @ diagonal)


def ldlq(
    scaled: Singles,
    bits: Bits,
    codebook: Codebook,
    column_factor: Singles,
    row_factor: Singles | None = None,
) -> NDArray[np.int16]:
    """The feedback loop, on weights in units of their steps.

    A weight makes up for those to its left. With a `row_factor`, it also makes up for those above.
    """
    errors, integers = np.empty(scaled.shape, np.float32), np.empty(scaled.shape, np.int16)
    round_run = _compiled(codebook.round_run)
    for left in range(0, scaled.shape[1], RUN_COLUMNS):
        run = slice(left, left + RUN_COLUMNS)
        weights, within = np.ascontiguousarray(scaled[:, run]), np.triu(column_factor[run, run])
        carried = errors[:, :left] @ column_factor[:left, run]
        targets, rounded = weights + carried, np.empty_like(weights)
        if row_factor is None:
            _round_rows(round_run, weights, targets, carried, rounded, bits, within, None)
        else:
            for top in range(0, len(scaled), TILE_ROWS):
                rows = slice(top, top + TILE_ROWS)
                targets[rows] += row_factor[:top, rows].T @ carried[:top]
                tile = weights[rows], targets[rows], carried[rows], rounded[rows], bits[rows]
                _round_rows(round_run, *tile, within, row_factor[rows, rows].T.copy())
        integers[:, run], errors[:, run] = rounded, weights - rounded
    return integers


@cache
def _compiled(round_run: RunRounder) -> Any:
    """As a C function, so that numba compiles and caches one loop for all codebooks."""
    row, square = numba.float32[::1], numba.float32[:, ::1]
    signature = numba.void(row, row, square, numba.int64, row)
    try:
        return numba.cfunc(signature, cache=True)(round_run)
    except RuntimeError:  # a read-only install with no home folder
        return numba.cfunc(signature)(round_run)


@jit
def _round_rows(
    round_run: RunRounder,
    weights: Singles,
    targets: Singles,
    carried: Singles,
    rounded: Singles,
    bits: Bits,
    within: Singles,
    above: Singles | None,
) -> None:
    """Round one run of each row. `above[i, j]` is how much row i makes up for row j.

    `carried` holds each row's errors times the columns' factor, which the rows below it read.
    """
    for row in range(len(weights)):
        if above is not None:
            for earlier in range(row):
                _add_multiple(targets[row], above[row, earlier], carried[earlier])
        round_run(weights[row], targets[row], within, bits[row], rounded[row])
        if above is not None:
            for column in range(len(within)):
                error = weights[row, column] - rounded[row, column]
                _add_multiple(carried[row], error, within[column])


@jit
def _add_multiple(total: Singles, factor: float, row: Singles) -> None:
    for column in range(len(total)):
        total[column] += factor * row[column]
