"""Refits an affine map before it is rounded, to make up for the errors of the maps before it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..graph.ops import Singles
from ..graph.products import gram, product
from .cholesky import inverse
from .hessian import RotatedInputs, equal_parts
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
    weight: Singles | None = None,
) -> Refit:
    """The change that best adds `residuals` to the outputs, by ridge regression.

    With a `weight`, they are inputs to be multiplied by it, and so stay narrow for a map that
    widens its input. They are overwritten.
    Much of a residual is noise. So each half of the passages proposes a change, and their sum is
    scaled by how far they agree.
    """
    targets, firsts = residuals.reshape(len(inputs.rows), -1), inputs.firsts
    mean = inputs.ordinary.astype(np.float32) @ targets / int(inputs.ordinary.sum())
    targets -= mean
    first_mean = targets[firsts].mean(axis=0) * (inputs.first_mean is not None)
    targets[firsts] -= first_mean
    targets *= inputs.roots

    sizes = np.sqrt(squared_norms(targets))
    limits = np.full(len(sizes), LARGEST_ERROR * np.median(sizes), np.float32)
    limits[firsts] *= np.sqrt(min(inputs.first_weight, inputs.length))
    targets *= np.minimum(1, limits / sizes)[:, None]

    middle = len(targets) // inputs.length // 2 * inputs.length
    halves = inputs.bands(slice(middle)), inputs.bands(slice(middle, None))

    def pulled(bands: list[slice], part: slice) -> Singles:
        total = np.zeros((part.stop - part.start, targets.shape[1]), np.float32)
        for band in bands:
            total += product(inputs.weighted(band, part).T, targets[band], rough=True)
        return total

    metric, changes = None if weight is None else gram(weight, rough=True), []
    for part, hessian in zip(
        equal_parts(inputs.rows.shape[1], len(hessians)), hessians, strict=True
    ):
        undone, (pull, other_pull) = inverse(hessian), (pulled(half, part) for half in halves)
        one, other = product(undone, pull), product(undone, other_pull)
        change = one + other
        if metric is not None:
            one, other = product(one, metric, rough=True), product(other, metric, rough=True)
        agreed, whole = np.vdot(one, other_pull), np.vdot(one + other, pull + other_pull)
        changes.append(change * np.clip(4 * agreed / (whole + 1e-30), 0, 1))
    weights = np.asarray(np.vstack(changes).T / len(changes), np.float32)
    if weight is None:
        return Refit(weights, mean, first_mean)
    return Refit(product(weight, weights, rough=True), weight @ mean, weight @ first_mean)
