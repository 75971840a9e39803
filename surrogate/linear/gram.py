"""The Gram matrix of some rows, from which every closed-form fit follows. Parts add up."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compiler.mesh.regression import principal

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Gram:
    weight: float
    """The number of rows, or their total weight."""
    total: Floats
    """The sum of the rows."""
    matrix: Floats

    @classmethod
    def of(cls, *columns: NDArray[Any], weights: NDArray[Any] | None = None) -> "Gram":
        """The sums for arrays [..., channels] that are laid side by side, with a weight for each
        row.
        """
        rows = np.concatenate(columns, -1, dtype=np.float64)
        rows = rows.reshape(-1, rows.shape[-1])
        roots = np.ones(len(rows)) if weights is None else np.sqrt(weights.ravel(), dtype=float)
        rows *= roots[:, None]
        return cls(float(roots @ roots), roots @ rows, rows.T @ rows)

    @staticmethod
    def merge(parts: Iterable["Gram"]) -> "Gram":
        return reduce(add, parts)

    def __add__(self, other: "Gram") -> "Gram":
        return Gram(
            self.weight + other.weight, self.total + other.total, self.matrix + other.matrix
        )

    @property
    def mean(self) -> Floats:
        return self.total / self.weight

    @property
    def covariance(self) -> Floats:
        return self.matrix / self.weight - np.outer(self.mean, self.mean)


def power(matrix: Floats, exponent: float, damping: float) -> Floats:
    """`matrix ** exponent`, after adding `damping` times the mean eigenvalue to each."""
    values, vectors = principal(matrix)
    damped = values + damping * (values.mean() or 1.0)
    return np.asarray(vectors * damped**exponent @ vectors.T)


def floored(sizes: Floats, share: float) -> Floats:
    """`sizes`, with none below `share` of their mean, and none zero."""
    return np.maximum(sizes, share * sizes.mean() or 1.0)


def partitioned(matrix: Floats, inputs: int) -> tuple[Floats, Floats]:
    """What a regression on the first `inputs` columns needs: their products with themselves, and
    with the other columns.
    """
    return matrix[:inputs, :inputs], matrix[:inputs, inputs:]
