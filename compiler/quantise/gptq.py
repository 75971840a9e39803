"""Rounding with error feedback, in which each weight makes up for the errors of those before it.

The cost of a matrix's errors E is taken to be trace(E H E' G), where H is the Hessian of its inputs
and G is that of its outputs. With H alone this is GPTQ (arXiv 2210.17323), and with both it is YAQA
(arXiv 2505.22988). The codebook rounds each run of columns; this file carries errors between runs.

Columns are rounded strand by strand, since a trellis code runs along every fourth column.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.format.ir import STRANDS
from ...runtime.format.trellis import Bytes
from ...runtime.literal.jit import jit
from ..graph.ops import Array, Singles
from ..graph.products import BLOCK, product
from .beam_search import SearchTables, add_multiple, search
from .cholesky import cholesky
from .codebook import Bits, Codebook, QuantisedMatrix, as_steps, nearest_even_levels
from .hessian import column_parts, damped, equal_parts
from .lanes import LANES

RUN_COLUMNS, SEARCHED_COLUMNS, TILE_ROWS = 64, 384, 64
"""A search has longer runs, since at the end of each it must give up all paths but one."""
OUTPUT_DAMPING = 0.15


def quantise_matrix(
    weight: Singles,
    bits: Bits,
    codebook: Codebook,
    factors: Sequence[Singles] = (),
    output_hessian: Singles | None = None,
) -> QuantisedMatrix:
    """Round to the nearest levels; or by GPTQ, given the `column_factor` of each of the
    `column_parts`; or by YAQA, given the Hessian of the outputs too."""
    best = np.empty(len(weight))
    for own in np.unique(bits).tolist():
        best[bits == own] = codebook.steps(weight[bits == own], own)
    multipliers, exponents = as_steps(best, round_up=bool(bits.max() > 6))
    steps = np.ldexp(multipliers, exponents)
    scaled = np.asarray(weight / steps[:, None].astype(np.float32), np.float32)
    integers, branches = np.empty(weight.shape, np.int16), np.zeros(weight.shape, np.uint8)
    if factors or codebook.coded(bits).any():
        order: Array | slice = slice(None)
        row_factor = None
        if factors and output_hessian is not None:
            # The costliest rows go first, so that the most others can make up for them.
            sizes = (steps / steps.max()).astype(np.float32)
            order = np.argsort(-output_hessian.diagonal() * sizes**2, kind="stable")
            costs = output_hessian[order].take(order, axis=1)
            costs *= sizes[order]
            costs *= sizes[order, None]
            row_factor, _ = ldl(damped(costs, OUTPUT_DAMPING))
            del costs
        parts = column_parts(weight.shape[1])
        factors = factors or [np.eye(part.stop - part.start, dtype=np.float32) for part in parts]
        found = ldlq(scaled[order], bits[order], codebook, factors, row_factor)
        integers[order], branches[order] = found
    else:
        integers = nearest_even_levels(scaled, bits)
    return QuantisedMatrix(integers, bits, multipliers, exponents, branches, codebook)


def ldl(hessian: Array) -> tuple[Singles, float]:
    """Factor a Hessian as U D U', where U is upper triangular with ones on its diagonal.

    Gives U, whose entry [i, j] is how much of the error of i that j makes up for; and the sum of
    D, which is what rounding errors of unit variance then cost.
    """
    factor = cholesky(hessian[::-1, ::-1])[::-1, ::-1]
    diagonal = factor.diagonal()
    return np.ascontiguousarray(factor / diagonal), float(np.square(diagonal, dtype=float).sum())


def column_factor(hessian: Array) -> Singles:
    """The `ldl` factor of an input Hessian, with the columns in the order of their rounding."""
    order = np.argsort(np.arange(len(hessian)) % STRANDS, kind="stable")
    return ldl(hessian[np.ix_(order, order)])[0]


def ldlq(
    scaled: Singles,
    bits: Bits,
    codebook: Codebook,
    factors: Sequence[Singles],
    row_factor: Singles | None = None,
) -> tuple[NDArray[np.int16], Bytes]:
    """The feedback loop, on weights in units of their steps. Gives their integers and branches.

    A weight makes up for those before it in its row. With a `row_factor`, it also makes up for
    those above.
    """
    (height, width), coded = scaled.shape, codebook.coded(bits)
    tables, longest = (codebook.tables, SEARCHED_COLUMNS) if coded.any() else (None, RUN_COLUMNS)
    rates = np.where(coded, 2 * bits, -bits).astype(np.int64)
    integers, branches = np.empty(scaled.shape, np.int16), np.empty(scaled.shape, np.uint8)
    for part, factor in zip(equal_parts(width, len(factors)), factors, strict=True):
        errors = np.empty((height, len(factor)), np.float32)
        for run, columns in _runs(part, longest):
            weights, within = np.ascontiguousarray(scaled[:, columns]), np.triu(factor[run, run])
            within = np.ascontiguousarray(np.pad(within, [(0, 0), (0, -len(within) % LANES)]))
            carried = product(errors[:, : run.start], factor[: run.start, run], rough=True)
            targets, rounded = weights + carried, np.empty_like(weights)
            path = np.zeros((height, 2 + len(within)), np.uint8)
            before = branches[:, columns.start % STRANDS : columns.start : STRANDS][:, -2:]
            path[:, 2 - before.shape[1] : 2] = before
            arrays: list[Any] = [weights, targets, carried, rounded, path, rates]
            first_step = columns.start // STRANDS
            if row_factor is None:
                _round_rows(within, tables, first_step, None, *arrays)
            else:
                for top in range(0, height, TILE_ROWS):
                    rows = slice(top, top + TILE_ROWS)
                    near, block = slice(top - top % BLOCK, top), slice(top, top + BLOCK)
                    if near.start == top:  # The rows that are far above come in one large product.
                        far = row_factor[:top, block].T, carried[:top]
                        targets[block] += product(*far, rough=True)
                    targets[rows] += row_factor[near, rows].T @ carried[near]
                    above = row_factor[rows, rows].T.copy()
                    _round_rows(within, tables, first_step, above, *(own[rows] for own in arrays))
            integers[:, columns], branches[:, columns] = rounded, path[:, 2:]
            errors[:, run] = weights - rounded
    return integers, branches


def _runs(part: slice, longest: int) -> Iterator[tuple[slice, slice]]:
    """Each run's places in the order of rounding, and its columns."""
    done = 0
    for first in range(part.start, min(part.start + STRANDS, part.stop)):
        length = len(range(first, part.stop, STRANDS))
        count = math.ceil(length / longest)
        for start, stop in pairwise(length * n // count for n in range(count + 1)):
            columns = slice(first + STRANDS * start, first + STRANDS * (stop - 1) + 1, STRANDS)
            yield slice(done + start, done + stop), columns
        done += length


@jit
def _round_rows(
    within: Singles,
    tables: SearchTables | None,
    first_step: int,
    above: Singles | None,
    weights: Singles,
    targets: Singles,
    carried: Singles,
    rounded: Singles,
    path: Bytes,
    rates: NDArray[np.int64],
) -> None:
    """Round one run of each row. A rate is a trellis's half-bits, or minus the bits of even levels.

    `targets` are the weights with the feedback from outside the run. The error of column i, which
    is its weight less its level, adds `within[i, j]` times itself to target j.
    `above[i, j]` is how much row i makes up for row j, and `carried` holds each row's errors times
    the columns' factor, which the rows below it read.
    """
    for row in range(len(weights)):
        own, wanted, levels, rate = weights[row], targets[row], rounded[row], rates[row]
        if above is not None:
            for earlier in range(row):
                add_multiple(wanted, above[row, earlier], carried[earlier])
        if rate < 0:
            edge = np.float32(1 << (-rate - 1))
            for column in range(len(own)):
                levels[column] = min(max(np.rint(wanted[column]), -edge), edge - np.float32(1))
                _feed(wanted, own[column] - levels[column], within, column)
        elif tables is not None:
            search(own, wanted, within, rate, tables, first_step, levels, path[row])
        if above is not None:
            total = carried[row]
            for column in range(len(own)):
                _feed(total, own[column] - levels[column], within, column)


@jit
def _feed(total: Singles, error: float, within: Singles, column: int) -> None:
    """Adds a row of the triangle. Its start is rounded down, which suits the vector units."""
    for later in range(np.uint(column & -RUN_COLUMNS), np.uint(len(total))):
        total[later] += error * within[np.uint(column), later]
