"""Dot products as the specification has them: AND and popcount, on two's-complement bit-planes."""

import numpy as np
from numpy.typing import NDArray

from ..format.ir import Integers
from .arithmetic import flat
from .jit import jit, popcount


def weight_planes(stored: NDArray[np.uint8]) -> Integers:
    """From [row, plane, byte], as a file has them, to [plane, word, row]."""
    words = np.pad(stored, [(0, 0), (0, 0), (0, -stored.shape[2] % 8)]).view("<i8")
    return np.ascontiguousarray(words.transpose(1, 2, 0))


@jit
def activation_planes(elements: Integers, bits: int) -> Integers:
    """One token's two's-complement bit-planes, as [plane, word], lowest bits first."""
    planes = np.zeros((bits, (len(elements) + 63) // 64), np.int64)
    for word in range(planes.shape[1]):
        group = elements[64 * word : 64 * word + 64]
        for plane in range(bits):
            packed = 0
            for bit in range(len(group)):
                packed |= (group[bit] >> plane & 1) << bit
            planes[plane, word] = packed
    return planes


@jit
def count_shared_bits(activation_plane: Integers, weight_plane: Integers, counts: Integers) -> None:
    """popcount(activation & weights), for every row. `weight_plane` is [word, row]."""
    for row in range(len(counts)):
        counts[row] = 0
    for word in range(len(activation_plane)):
        activation = activation_plane[word]
        for row in range(len(counts)):
            counts[row] += popcount(activation & weight_plane[word, row])


@jit
def accumulate(activation: Integers, weights: Integers, sums: Integers) -> None:
    """Adds to each row's sum the counts of all plane pairs. A top plane counts as negative."""
    counts = np.empty(weights.shape[2], np.int64)
    for j in range(len(weights)):
        for i in range(len(activation)):
            count_shared_bits(activation[i], weights[j], counts)
            negative = (i == len(activation) - 1) != (j == len(weights) - 1)
            for row in range(len(sums)):
                sums[row] += (-counts[row] if negative else counts[row]) << (i + j)


def dot_products(rows: Integers, bits: Integers, weights: Integers) -> Integers:
    """Each of `rows`, which has its own number of `bits`, with each row of the weights."""
    return _dot_products(flat(rows).reshape(rows.shape), bits, weights)


@jit
def _dot_products(rows: Integers, bits: Integers, weights: Integers) -> Integers:
    sums = np.zeros((len(rows), weights.shape[2]), np.int64)
    for row in range(len(rows)):
        accumulate(activation_planes(rows[row], bits[row]), weights, sums[row])
    return sums


def matrix_planes(matrix: Integers, bits: int) -> Integers:
    """The planes of a matrix that is computed, and not stored, as `weight_planes` gives them."""
    padded = np.zeros((len(matrix), -(-matrix.shape[1] // 64) * 64), np.int64)
    padded[:, : matrix.shape[1]] = matrix
    planes = activation_planes(padded.reshape(-1), bits).reshape(bits, len(matrix), -1)
    return np.ascontiguousarray(planes.transpose(0, 2, 1))


def count_planes(activation: Integers, weights: Integers) -> Integers:
    """Every count that `accumulate` adds up, as [row, activation plane, weight plane]."""
    counts = np.empty((len(activation), len(weights), weights.shape[2]), np.int64)
    for i, j in np.ndindex(counts.shape[:2]):
        count_shared_bits(activation[i], weights[j], counts[i, j])
    return counts.transpose(2, 0, 1)
