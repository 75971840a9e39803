"""One affine map, quantised behind its rotation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..graph.calibrating import Pending
from ..graph.ops import Singles
from .codebook import Bits, Codebook, QuantisedMatrix
from .gptq import column_factor, quantise_matrix
from .hadamard import Rotation
from .hessian import RotatedInputs
from .refit import Refit

BAND_WEIGHTS = 1 << 22
"""Rounding makes several copies of what it is given, so it is given about so many at a time."""


class Calibration(NamedTuple):
    """What rounding a matrix needs to know of its inputs."""

    rotation: Rotation
    factors: Sequence[Singles] = ()
    """The `column_factor` of each part of the input Hessian. With none, there is no feedback."""
    first_mean: Singles | None = None
    """The mean rotated first token, if first tokens have a bias of their own."""

    @classmethod
    def of(cls, inputs: RotatedInputs, hessians: Sequence[Singles]) -> "Calibration":
        return cls(inputs.rotation, [*map(column_factor, hessians)], inputs.first_mean)


class QuantisedAffine(NamedTuple):
    rotation: Rotation
    matrix: QuantisedMatrix
    correction: Singles
    """What to add to the bias."""
    first_correction: Singles | None = None
    """What to add besides for the first token, if it has a bias of its own."""

    def outputs(self, inputs: RotatedInputs, weight: Singles, bias: Singles | None) -> Pending:
        """As the engine will give them, but for its rounding of the activations."""
        x = inputs.rows.reshape(-1, inputs.length, inputs.rows.shape[1])
        biases = self.bias(weight, bias).astype(np.float32), self.first_correction
        return Pending(x, self.matrix.weights, *biases)

    def bias(self, weight: Singles, bias: Singles | None) -> Singles:
        """The floating map's, with what centring took out of the outputs, and the correction."""
        centred = weight @ self.rotation.centre.astype(np.float32) + self.correction
        return np.asarray(centred if bias is None else centred + bias)


def quantise_affine(
    weight: Singles,
    bits: Bits,
    codebook: Codebook,
    calibration: Calibration,
    output_hessian: Singles | None = None,
    refit: Refit | None = None,
) -> QuantisedAffine:
    rotation, factors, first_mean = calibration
    band_rows = BAND_WEIGHTS // rotation.width if output_hessian is None else len(weight)
    bands, (correction, first_correction) = [], np.zeros((2, len(weight)), np.float32)
    for rows in (slice(at, at + band_rows) for at in range(0, len(weight), band_rows)):
        rotated = rotation.weights(weight[rows])
        wanted = rotated if refit is None else rotated + refit.weights[rows]
        bands.append(quantise_matrix(wanted, bits[rows], codebook, factors, output_hessian))
        if first_mean is not None:
            first_correction[rows] = (rotated - bands[-1].weights) @ first_mean
    if refit is not None:
        correction, first_correction = refit.bias, first_correction + refit.first_bias
    matrix = QuantisedMatrix.stacked(bands)
    return QuantisedAffine(
        rotation, matrix, correction, None if first_mean is None else first_correction
    )
