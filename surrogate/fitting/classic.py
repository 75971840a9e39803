"""The classic fit: principal bases from training text, and ridge regression between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...compiler import Mesh
from ...compiler.graph.arrays import ArrayOps
from ...compiler.mesh.features import CLASSIC
from ...compiler.mesh.regression import principal, ridge_solve
from ...compiler.progress import track
from ..linear.gram import Floats, Gram, floored, partitioned
from ..linear.window_stats import with_weights
from .endpoints import endpoint_error
from .store import Activations

RIDGES = (10.0, 80.0, 800.0, 8000.0)


@dataclass(frozen=True)
class Basis:
    """Principal directions, largest first. Any leading few of them are the basis of that rank."""

    mean: Floats
    directions: Floats
    """[width, width], as columns."""
    spreads: Floats

    @classmethod
    def of(cls, gram: Gram) -> "Basis":
        variances, directions = principal(gram.covariance)
        return cls(gram.mean, directions, floored(np.sqrt(variances), 1e-3))

    def encoder(self, rank: int) -> tuple[Floats, Floats]:
        """`E` and `c` that give coordinates of unit variance."""
        matrix = (self.directions[:, :rank] / self.spreads[:rank]).T
        return matrix, matrix @ self.mean


def bases(train: Activations, scale: float) -> tuple[Basis, Basis]:
    """The principal bases of the input and of the update, in units of `scale`."""
    inputs = Gram.merge(Gram.of(x / scale) for x, _ in train.stream())
    updates = Gram.merge(Gram.of(update / scale) for _, update in train.stream())
    return Basis.of(inputs), Basis.of(updates)


def fit_classic(
    blank: Mesh,
    features: str,
    rank: int,
    both: tuple[Basis, Basis],
    train: Activations,
    validation: Activations,
    ridges: Sequence[float] = RIDGES,
) -> tuple[Mesh, dict[str, Any]]:
    """The mesh of the ridge with the least validation endpoint error, and every ridge's error."""
    inputs, updates = both
    (encoder, centre), (reader, offset) = inputs.encoder(rank), updates.encoder(rank)

    def gram_of(x: Any, update: Any) -> Gram:
        ops = ArrayOps()
        phi = CLASSIC[features](ops, ops.clip(x / blank.scale @ encoder.T - centre))
        return Gram.of(phi, np.ones_like(phi[..., :1]), update / blank.scale @ reader.T - offset)

    gram = Gram.merge(gram_of(*pair) for pair in train.stream()).matrix
    products = partitioned(gram, len(gram) - rank)
    fixed = {
        "E": encoder,
        "c": centre,
        "D": updates.directions[:, :rank] * updates.spreads[:rank],
        "b": updates.mean,
    }
    meshes = [
        with_weights(blank, features, C=ridge_solve(*products, ridge).T, **fixed)
        for ridge in track(ridges, f"Fitting {features} {rank}")
    ]
    errors = [endpoint_error(mesh, validation) for mesh in meshes]
    best = int(np.argmin([error or 0 for error in errors]))
    tried = [{"ridge": r, "endpoint_error": e} for r, e in zip(ridges, errors, strict=True)]
    return meshes[best], {"ridge": ridges[best], "ridges": tried}
