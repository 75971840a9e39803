"""Refits an affine map before it is rounded, to make up for the errors of the maps before it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..graph.ops import Singles
from .hessian import RotatedInputs, column_parts
from .outliers import squared_norms

LARGEST_ERROR = 3.0
"""No token's error counts as more than this many times the median one."""


class Refit(NamedTuple):
    """What to add to the rotated weights, to the bias, and to the first token's bias as well."""

    weights: Singles
    bias: Singles
    first_bias: Singles


def refit(
    inputs: RotatedInputs,
    hessians: Sequence[Singles],
    residuals: Singles,
    to_outputs: Callable[[Singles], Singles],
) -> Refit:
    """The change that best adds `to_outputs(residuals)` to the outputs, by ridge regression.

    `to_outputs` is linear, and lets residuals stay narrow for a map that widens its input.
    Much of a residual is noise. So each half of the passages proposes a change, and their sum is
    scaled by how far they agree.
    """
    (rows, roots), firsts = inputs.weighted, inputs.firsts
    mean = inputs.ordinary.astype(np.float32) @ residuals / int(inputs.ordinary.sum())
    targets = residuals - mean
    first_mean = targets[firsts].mean(axis=0) * (inputs.first_mean is not None)
    targets[firsts] -= first_mean
    targets *= roots

    sizes = np.sqrt(squared_norms(targets))
    limits = np.full(len(sizes), LARGEST_ERROR * np.median(sizes), np.float32)
    limits[firsts] *= np.sqrt(min(inputs.first_weight, inputs.length))
    targets *= np.minimum(1, limits / sizes)[:, None]

    middle = len(rows) // inputs.length // 2 * inputs.length
    halves = slice(middle), slice(middle, None)
    crossed = np.hstack([rows[half].T @ targets[half] for half in halves])
    changes = []
    for part, hessian in zip(column_parts(rows.shape[1]), hessians, strict=True):
        one, other = map(to_outputs, np.hsplit(np.linalg.solve(hessian, crossed[part]), 2))
        pull, other_pull = map(to_outputs, np.hsplit(crossed[part], 2))
        agreed, whole = np.vdot(one, other_pull), np.vdot(one + other, pull + other_pull)
        changes.append((one + other) * np.clip(4 * agreed / (whole + 1e-30), 0, 1))
    weights = np.asarray(np.vstack(changes).T / len(changes), np.float32)
    return Refit(weights, to_outputs(mean), to_outputs(first_mean))
