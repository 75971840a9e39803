"""What one affine map is given, token by token, and how much each token counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..precision.feedback import column_parts
from ..precision.rotation import Rotation, Singles

MOST_ENERGY = 3.0
"""No later token counts for more than this many usual ones."""


def damping(columns: int, tokens: int) -> float:
    """What to add to second moments, as a share of their mean. Few tokens are trusted less."""
    return 0.03 + 1.5 * columns / tokens


def energies(rows: Singles) -> Singles:
    return np.asarray(np.einsum("...c,...c->...", rows, rows) + np.float32(1e-30))


def steadied(rows: Singles) -> Singles:
    """The same energy in all, shared more evenly, so that a few rows do not decide the moments."""
    own = energies(rows)
    even = np.sqrt(own)
    return np.asarray(rows * np.sqrt(even * (own.sum() / even.sum()) / own)[:, None])


@dataclass(frozen=True)
class Operands:
    rotated: Singles
    """[tokens, columns], the passages laid end to end."""
    length: int
    ordinary: NDArray[np.bool_]
    first_weight: float
    """How many later tokens a first token counts for, since all of them attend to it."""
    first_apart: bool
    """Whether first tokens have a bias of their own."""

    @property
    def firsts(self) -> slice:
        return slice(0, None, self.length)

    def means(self, rows: Singles) -> tuple[Singles, Singles]:
        """Of anything that each token has: the ordinary tokens' mean, and the first tokens'."""
        usual = self.ordinary.astype(np.float32) @ rows / int(self.ordinary.sum())
        return usual, rows[self.firsts].mean(axis=0) if self.first_apart else usual

    def centred(self, rows: Singles) -> Singles:
        usual, first = self.means(rows)
        centred = rows - usual
        centred[self.firsts] = rows[self.firsts] - first
        return centred

    @cached_property
    def weighed(self) -> tuple[Singles, Singles]:
        """The centred rows, each times the root of its weight; and those roots."""
        rows = self.centred(self.rotated)
        sizes = energies(rows)
        sizes /= sizes[self.ordinary].mean()
        weights = np.minimum(1 / np.sqrt(sizes + 0.25), MOST_ENERGY / sizes)
        weights[self.firsts] = np.minimum(self.first_weight, self.length / sizes[self.firsts])
        roots = np.sqrt(weights)[:, None]
        rows *= roots
        return rows, roots

    def moments(self, rotation: Rotation, spread: Singles, tokens: int) -> list[Singles]:
        """The second moments of each part of the columns, damped as befits so many tokens.

        Half of the damping is what independent channels of this `spread` would give.
        """
        variances = np.square(rotation.gains * spread, dtype=np.float32) + 1e-30
        prior = rotation.mixed(rotation.mixed(np.diag(variances)).T)
        prior /= 2 * prior.diagonal().mean()
        prior[np.diag_indices_from(prior)] += 0.5
        found = []
        for part in column_parts(rotation.width):
            rows = np.ascontiguousarray(self.weighed[0][:, part])
            size = energies(rows)[self.ordinary].sum() / rows.shape[1]
            added = float(damping(rows.shape[1], tokens) * size + 1e-20)
            found.append(rows.T @ rows + added * prior[part, part])
        return found
