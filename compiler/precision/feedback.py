"""Rounding in which each weight makes up for the errors of those before it.

The cost of a matrix's errors E is taken to be trace(E H E' G): H holds the second moments of its
inputs, and G those of the gradients of its outputs. With H alone this is GPTQ (arXiv 2210.17323),
and with both it is the rule of YAQA (arXiv 2505.22988).
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.literal.jit import jit

Singles = NDArray[np.float32]

TILE = 64
MOST_JOINT_COLUMNS = 1536
"""A wider matrix is rounded in parts, so that the work grows only with the number of weights."""


def column_parts(width: int) -> list[slice]:
    count = math.ceil(width / MOST_JOINT_COLUMNS)
    return [slice(width * n // count, width * (n + 1) // count) for n in range(count)]


def factored(moments: NDArray[Any]) -> tuple[Singles, float]:
    """M of the moments M D M', where M is upper triangular with ones on its diagonal, and the sum
    of D. M[i, j] is how much of the error of i that j makes up for; D is what errors then cost.
    """
    factor = np.linalg.cholesky(moments[::-1, ::-1].astype(np.float64))[::-1, ::-1]
    diagonal = factor.diagonal()
    return np.ascontiguousarray(factor / diagonal, np.float32), float(diagonal @ diagonal)


def round_in_turn(
    scaled: Singles, highs: Singles, across: Sequence[Singles], down: Singles | None = None
) -> NDArray[np.int16]:
    """Round each row to the integers from `-high - 1` to its `high`.

    `across` has the factor of each part of the columns, and `down` is that of the rows.
    """
    parts = zip(column_parts(scaled.shape[1]), across, strict=True)
    if down is None:
        return np.vstack(
            [_by_columns(scaled[:, part].T.copy(), highs, own) for part, own in parts]
        ).T
    return np.hstack([_by_tiles(scaled[:, part], highs, own, down) for part, own in parts])


def _by_columns(columns: Singles, highs: Singles, across: Singles) -> NDArray[np.int16]:
    """No row waits for another. `columns` is [column, row], and is overwritten by the errors."""
    integers, feedback, lows = np.empty(columns.shape, np.int16), across.T.copy(), -highs - 1
    for start in range(0, len(columns), TILE):
        stop = start + TILE
        wanted = columns[start:stop] + feedback[start:stop, :start] @ columns[:start]
        for c, own in enumerate(wanted, start):
            own += feedback[c, start:c] @ columns[start:c]
            np.minimum(np.maximum(np.rint(own, out=own), lows, out=own), highs, out=own)
            integers[c] = own
            columns[c] -= own
    return integers


def _by_tiles(scaled: Singles, highs: Singles, across: Singles, down: Singles) -> NDArray[np.int16]:
    """Each weight waits for all those that are neither below it nor to its right."""
    errors, integers = np.empty(scaled.shape, np.float32), np.empty(scaled.shape, np.int16)
    for left in range(0, scaled.shape[1], TILE):
        columns = slice(left, left + TILE)
        owed = errors[:, :left] @ across[:left, columns]
        wanted, within = scaled[:, columns] + owed, np.triu(across[columns, columns])
        weights, rounded = np.ascontiguousarray(scaled[:, columns]), np.empty_like(owed)
        for top in range(0, len(scaled), TILE):
            rows = slice(top, top + TILE)
            wanted[rows] += down[:top, rows].T @ owed[:top]
            tile = weights[rows], wanted[rows], owed[rows], rounded[rows]
            _round_tile(*tile, highs[rows], within, down[rows, rows].T.copy())
        integers[:, columns], errors[:, columns] = rounded, weights - rounded
    return integers


@jit
def _round_tile(
    weights: Singles,
    wanted: Singles,
    owed: Singles,
    rounded: Singles,
    highs: Singles,
    within: Singles,
    above: Singles,
) -> None:
    """`owed` is each row's errors times the columns' factor. It gains those of this tile."""
    width = weights.shape[1]
    own, aims = np.empty(width, np.float32), np.empty(width, np.float32)
    for row in range(len(weights)):
        own[:], aims[:], high = 0, wanted[row], highs[row]
        for earlier in range(row):
            share = above[row, earlier]
            for c in range(width):
                aims[c] += share * owed[earlier, c]
        for column in range(width):
            rounded[row, column] = min(max(np.rint(aims[column] + own[column]), -high - 1), high)
            error = weights[row, column] - rounded[row, column]
            for c in range(width):
                own[c] += error * within[column, c]
        for c in range(width):
            owed[row, c] += own[c]
