"""The Hessian of an affine map's error: the second moments of its rotated, weighted inputs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..graph.ops import Array, Doubles, Singles
from ..graph.products import gram
from .hadamard import Rotation, choose_rotation
from .outliers import ordinary_tokens, squared_norms

JOINT_COLUMNS = {0: 1536, 6_000: 2048, 24_000: 4096}
"""From so many tokens on, so many columns are rounded together. A wider matrix goes in parts, since
few tokens say little of far columns, and so that the work grows only with the number of weights."""
TOKENS_AT_ONCE = 6144
MOST_TOKEN_WEIGHT = 3.0
"""No token after the first adds more to a Hessian than this many ordinary ones."""
FIRST_SHARE = 0.3
"""Unless gradients say otherwise, the first token counts for this share of its whole passage."""


def column_parts(width: int, tokens: int = 0) -> list[slice]:
    most = max(columns for least, columns in JOINT_COLUMNS.items() if tokens >= least)
    return equal_parts(width, math.ceil(width / most))


def equal_parts(width: int, count: int) -> list[slice]:
    return [slice(width * n // count, width * (n + 1) // count) for n in range(count)]


def damping(columns: int, tokens: int) -> float:
    """What to add to a Hessian's diagonal, as a share of its mean. Few tokens are trusted less."""
    return 0.03 + 1.5 * columns / tokens


def damped(hessian: Array, share: float) -> Array:
    result = np.array(hessian)
    result[np.diag_indices_from(result)] += share * (result.trace() / len(result) or 1)
    return result


def column_norms(weight: Singles, unit_rows: bool = False) -> Doubles:
    """Use `unit_rows` where each row's bits suit its sensitivity, since all then count alike."""
    scales = 1 / squared_norms(weight) if unit_rows else np.ones(len(weight), np.float32)
    return np.asarray(np.sqrt(np.einsum("rc,rc,r->c", weight, weight, scales), dtype=np.float64))


class FirstToken(NamedTuple):
    """Every later token attends to the first, whose activations are often massive."""

    weight: float | None = None
    """How many later tokens its error counts for."""
    own_bias: bool | None = None
    """Whether it gets a bias of its own. If this is None, its size decides."""


@dataclass(frozen=True)
class RotatedInputs:
    """What one affine map is given on the calibration passages, and how much each token counts."""

    rotation: Rotation
    rows: Singles
    """[tokens, columns], with the passages laid end to end."""
    variances: Singles
    """Of each channel, between the rotation's gains and its transform."""
    length: int
    """The tokens in a passage."""
    ordinary: NDArray[np.bool_]
    first: FirstToken

    @classmethod
    def of(
        cls,
        x: Singles,
        norms: Doubles,
        first: FirstToken,
        smoothing: float = 0.5,
        gain_limit: float = math.inf,
        overwrite: bool = False,
    ) -> "RotatedInputs":
        """`x` is [passages, tokens, channels], and `norms` are those of the weight's columns.

        With `overwrite`, the rotated rows may take the place of `x`.
        """
        rows, ordinary = x.reshape(-1, x.shape[2]), ordinary_tokens(x)
        rotated = choose_rotation(rows, ordinary, norms, smoothing, gain_limit, overwrite)
        return cls(*rotated, x.shape[1], ordinary, first)

    @property
    def firsts(self) -> slice:
        return slice(0, None, self.length)

    @property
    def first_weight(self) -> float:
        return self.first.weight or max(FIRST_SHARE * self.length, 1)

    @cached_property
    def first_mean(self) -> Singles | None:
        """The mean first token, if it has a bias of its own. The ordinary tokens' mean is zero."""
        mean, own_bias = self.rows[self.firsts].mean(axis=0), self.first.own_bias
        if own_bias is None:
            usual = self.sizes[self.ordinary].mean()
            own_bias = self.first_weight * float(mean @ mean) > self.length * usual
        return mean if own_bias else None

    @cached_property
    def sizes(self) -> Singles:
        return squared_norms(self.rows)

    @cached_property
    def roots(self) -> Singles:
        """A column of the root of each token's weight."""
        sizes = self.sizes.copy()
        if self.first_mean is not None:
            sizes[self.firsts] = squared_norms(self.rows[self.firsts] - self.first_mean)
        sizes /= sizes[self.ordinary].mean()
        weights = np.minimum(1 / np.sqrt(sizes + 0.25), MOST_TOKEN_WEIGHT / sizes)
        weights[self.firsts] = np.minimum(self.first_weight, self.length / sizes[self.firsts])
        return np.asarray(np.sqrt(weights)[:, None])

    def bands(self, tokens: slice = slice(None)) -> list[slice]:
        """A few whole passages at a time, so that no second copy of all the rows is made."""
        start, stop, _ = tokens.indices(len(self.rows))
        step = -(-TOKENS_AT_ONCE // self.length) * self.length
        return [slice(at, min(at + step, stop)) for at in range(start, stop, step)]

    def weighted(self, band: slice, part: slice) -> Singles:
        """Some of the rows that no bias accounts for, each times the root of its weight."""
        given, roots, firsts = self.rows[band, part], self.roots[band], self.firsts
        rows = given * roots
        if self.first_mean is not None:
            rows[firsts] = (given[firsts] - self.first_mean[part]) * roots[firsts]
        return rows

    def hessians(self, tokens: int | None = None) -> list[Singles]:
        """One for each of the `column_parts`, damped as suits so many tokens, by default these.

        Half of the damping is the identity, and half is what independent channels would give.
        """
        found = []
        for part in column_parts(self.rotation.width, len(self.rows)):
            size = part.stop - part.start
            hessian, squares = np.zeros((size, size), np.float32), 0.0
            for band in self.bands():
                hessian += gram(rows := self.weighted(band, part), rough=True)
                squares += squared_norms(rows)[self.ordinary[band]].sum()
            prior = self.rotation.covariance(self.variances, part)
            prior /= 2 * self.variances.sum() * (1 << self.rotation.levels) / self.rotation.width
            prior[np.diag_indices_from(prior)] += 0.5
            prior *= damping(size, tokens or len(self.rows)) * float(squares) / size + 1e-20
            found.append(np.add(hessian, prior, out=hessian))
        return found
