"""Cholesky's factor and the inverse of a damped Hessian, by blocks of float32 products.

NumPy does both in float64, and inverts as if the matrix were not symmetric. Damping keeps the
condition number far inside what float32 allows.
"""

import numpy as np

from ..graph.ops import Array, Singles
from ..graph.products import BLOCK, bands, gram, product

LEAST_HALVED = 64


def cholesky(hessian: Array) -> Singles:
    """The lower factor."""
    scale = np.sqrt(hessian.diagonal().max(), dtype=np.float64)
    factor = np.zeros(hessian.shape, np.float32)
    for own in bands(len(hessian), BLOCK):
        panel, done = hessian[own.start :, own] / scale**2, factor[own.start :, : own.start]
        panel -= product(done, done[:BLOCK].T)
        factor[own, own] = np.linalg.cholesky(panel[:BLOCK])
        if own.stop < len(hessian):
            undone = _inverse_of_lower(factor[own, own])
            factor[own.stop :, own] = product(panel[BLOCK:].astype(np.float32), undone.T)
    factor *= np.float32(scale)
    return factor


def inverse(hessian: Array) -> Singles:
    return np.asarray(gram(_inverse_of_lower(cholesky(hessian))))


def _inverse_of_lower(factor: Singles) -> Singles:
    if len(factor) <= LEAST_HALVED:
        return np.asarray(np.linalg.inv(factor), np.float32)
    undone, (one, other) = np.zeros_like(factor), bands(len(factor), -(-len(factor) // 2))
    for own in one, other:
        undone[own, own] = _inverse_of_lower(factor[own, own])
    undone[other, one] = -product(
        undone[other, other], product(factor[other, one], undone[one, one])
    )
    return undone
