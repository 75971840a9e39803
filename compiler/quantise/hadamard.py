"""The randomised Hadamard rotation that is put before each affine map of a model.

Each channel is centred, scaled so that the activations and the weights share its outliers, given a
random sign, and mixed with its neighbours by a Walsh-Hadamard transform. Both sides are then nearly
Gaussian, so that one step for a row of weights, and one for a token, lose little.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import HdccError
from ...runtime.format.ir import FRACTION_BITS
from ..graph.ops import Doubles, Singles
from ..graph.products import cached_bands, product
from .outliers import floored

LEAST_LEVELS, MOST_LEVELS = 6, 8
"""A transform mixes groups of 2^levels channels."""
VALUES_AT_ONCE = 1 << 19
ESCAPING_PEAK = 8.0
"""A token whose peak is this many times the usual one is quantised to 16 bits, and not 8."""


@dataclass(frozen=True)
class Rotation:
    """An input becomes `hadamard(gains * (x - centre))`, and the weights are changed to match."""

    centre: Doubles
    gains: Doubles
    escape: int = 0
    """A rotated token takes 16 bits if its peak, in Q24, is longer than this many bits."""

    @classmethod
    def of_signs(cls, width: int) -> "Rotation":
        """For a matrix that has no activations to suit, as an embedding that is not tied."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], width)
        return cls(0 * signs, signs / 8)

    @property
    def width(self) -> int:
        return padded_width(len(self.gains))

    @property
    def levels(self) -> int:
        return min((self.width & -self.width).bit_length() - 1, MOST_LEVELS)

    def activations(self, x: Singles) -> Singles:
        centre, gains = self.centre.astype(np.float32), self.gains.astype(np.float32)
        return self.hadamard(np.asarray((x - centre) * gains, np.float32))

    def weights(self, weight: Singles) -> Singles:
        gains = np.asarray(self.gains * 2.0**self.levels, np.float32)
        return self.hadamard(np.asarray(weight / gains, np.float32))

    def mean_squares(self, weight: Singles) -> Singles:
        """Of each row of `weights(weight)`. The transform only scales a row's length."""
        scales = (1 / (self.gains**2 * 2.0**self.levels * self.width)).astype(np.float32)
        return np.asarray(np.einsum("rc,rc,c->r", weight, weight, scales))

    def original_weights(self, rotated: Singles) -> Singles:
        """The inverse of `weights`."""
        return self.hadamard(rotated)[:, : len(self.gains)] * self.gains.astype(np.float32)

    def hadamard(self, rows: Singles) -> Singles:
        if rows.shape[1] < self.width:
            rows = np.pad(rows, [(0, 0), (0, self.width - rows.shape[1])])
        matrix = hadamard_matrix(self.levels)
        rotated: Singles = product(rows.reshape(-1, len(matrix)), matrix)
        return rotated.reshape(len(rows), -1)

    def covariance(self, variances: Singles, part: slice) -> Singles:
        """Among these rotated channels, if the scaled ones are independent, with `variances`.

        Within a group, entry [i, j] is entry i XOR j of the variances' own transform.
        """
        transformed, group = self.hadamard(variances[None])[0], 1 << self.levels
        channels = np.arange(self.width, dtype=np.int32)[part]
        differing = channels[:, None] ^ channels
        within = transformed[(channels[:, None] & -group) | (differing & (group - 1))]
        return np.asarray(within * (differing < group), np.float32)


def padded_width(width: int) -> int:
    return -(-width >> LEAST_LEVELS) << LEAST_LEVELS


@cache
def hadamard_matrix(levels: int) -> Singles:
    places = np.arange(1 << levels)
    return np.where(np.bitwise_count(places[:, None] & places) % 2, -1, 1).astype(np.float32)


def choose_rotation(
    rows: Singles,
    ordinary: NDArray[np.bool_],
    column_norms: Doubles,
    smoothing: float,
    gain_limit: float,
    overwrite: bool,
) -> tuple[Rotation, Singles, Singles]:
    """The rotation for these inputs, the inputs once rotated, and each scaled channel's variance.

    The gains are SmoothQuant's: the activations keep the share `smoothing` of each channel's
    unevenness, and the weights take the rest. No gain is over `gain_limit` times from the median.
    """
    if not (ordinary.any() and np.isfinite(column_norms).all()):
        raise HdccError("the model's weights or activations are too large to be quantised")
    pieces, count = list(cached_bands(rows, VALUES_AT_ONCE)), ordinary.sum()
    centre, squares = np.zeros((2, rows.shape[1]))
    for own in pieces:
        centre += rows[own][ordinary[own]].sum(axis=0, dtype=np.float64) / count
    for own in pieces:
        squares += np.square(rows[own][ordinary[own]] - centre.astype(np.float32)).sum(axis=0)
    deviations = np.sqrt(squares / count)
    spread = np.maximum(floored(deviations), 2.0**-FRACTION_BITS)  # The engine sees nothing finer.
    gains = (floored(column_norms) * spread) ** smoothing / spread
    gains = np.clip(gains / np.median(gains), 1 / gain_limit, gain_limit)
    gains *= np.random.default_rng(len(gains)).choice([-1, 1], len(gains))
    levels = Rotation(centre, gains).levels
    gains /= math.sqrt(np.mean((gains * spread) ** 2) * 2**levels)  # so that results are near 1

    rotation, peaks = Rotation(centre, gains), np.empty(len(rows), np.float32)
    in_place = overwrite and rotation.width == rows.shape[1]
    rotated = rows if in_place else np.empty((len(rows), rotation.width), np.float32)
    for own in pieces:
        rotated[own] = rotation.activations(rows[own])
        peaks[own] = np.abs(rotated[own]).max(axis=1)
    peaks = peaks[ordinary]
    threshold = max(ESCAPING_PEAK * np.median(peaks), np.quantile(peaks, 0.995))
    escape = int(np.clip(math.frexp(threshold)[1] + FRACTION_BITS, 0, 62))
    variances = np.square(gains * deviations, dtype=np.float32) + np.float32(1e-30)
    return Rotation(centre, gains, escape), rotated, variances
