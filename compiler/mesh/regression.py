"""Ridge regression from Gram matrices, and its reduced-rank form, for planned and fitted meshes.

For inputs X and outputs Y, both with a row for each token, `gram` is X^T X and `crossed` is X^T Y.
"""

from typing import NamedTuple

import numpy as np

from ..graph.ops import Array


def ridge_solve(gram: Array, crossed: Array, ridge: float | Array) -> Array:
    """The weights, [inputs, outputs]. `ridge` is one number, or one for each input."""
    penalised = gram.copy()
    penalised[np.diag_indices_from(gram)] += ridge
    return np.linalg.solve(penalised, crossed)


def principal(matrix: Array) -> tuple[Array, Array]:
    """A positive semi-definite matrix's eigenvalues, largest first, and its vectors as columns."""
    values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values[::-1], 0), vectors[:, ::-1].copy()


class ReducedRank(NamedTuple):
    """The best regression of rank r is `directions[:, :r] @ readers[:r]`, applied to an input."""

    weights: Array
    """Those of full rank, as `ridge_solve` gives them."""
    directions: Array
    """Orthonormal columns among the outputs."""
    gains: Array
    """How much squared error each direction removes, largest first."""

    @classmethod
    def solve(cls, gram: Array, crossed: Array, ridge: float | Array) -> "ReducedRank":
        weights = ridge_solve(gram, crossed, ridge)
        gains, directions = principal(crossed.T @ weights)
        return cls(weights, directions, gains)

    @property
    def readers(self) -> Array:
        """For each direction, the row that reads its coordinate from an input."""
        return (self.weights @ self.directions).T
