"""Runs one block on the calibration passages, and quantises each affine map as it comes to it."""

from collections.abc import Mapping

import numpy as np

from ..graph.block_arrays import BlockArrays
from ..graph.ops import Array, Singles
from ..quantise.affine import Calibration, QuantisedAffine, quantise_affine
from ..quantise.hessian import RotatedInputs, column_norms
from ..quantise.refit import Refit, refit
from .decoder import Parts
from .plan import Map, Plan, Weighting
from .targets import Targets

SMOOTHED_BITS, SMOOTHINGS = (5, 8), (0.75, 0.5)
"""The fewer bits that the weights have, the more of the outliers are left to the activations."""


class BlockQuantiser(BlockArrays):
    """With `targets`, it computes what the quantised block will. Without, it stays floating."""

    def __init__(
        self,
        plan: Plan,
        index: int,
        parts: Parts,
        targets: Targets | None,
        weightings: Mapping[str, Weighting],
    ) -> None:
        """`weightings` are those of a mesh's maps, which the plan does not know."""
        self._plan, self._index, self._parts = plan, index, parts
        self._targets, self._weightings = targets, weightings
        self.maps: dict[str, QuantisedAffine] = {}
        self.attended: tuple[Singles, Singles] | None = None
        """The queries and the keys, if the block has attention."""

    def attend(
        self, queries: Array, keys: Array, values: Array, heads: int, scale: float, window: int
    ) -> Array:
        self.attended = queries, keys
        return super().attend(queries, keys, values, heads, scale, window)

    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        plan, targets, which = self._plan, self._targets, Map(name, self._index)
        bits = plan.bits_of(which, len(weight))
        first, output_hessian = self._weightings.get(name) or plan.weighting(which)
        smoothing = float(np.interp(bits.mean(), SMOOTHED_BITS, SMOOTHINGS))
        norms = column_norms(weight, unit_rows=plan.sensitivities is not None)
        inputs = RotatedInputs.of(x, norms, first, smoothing)
        hessians = inputs.hessians() if plan.error_feedback else []
        calibration = Calibration.of(inputs, hessians)
        change = None if targets is None else self._refit(targets, name, x, inputs, hessians)
        quantised = quantise_affine(
            weight, bits, plan.codebook, calibration, output_hessian, change
        )
        self.maps[name] = quantised
        if targets is None:
            return super().affine(name, x, weight, bias)
        y = quantised.outputs(inputs, weight, bias).reshape(*x.shape[:2], -1)
        targets.record(name, self._parts, y)
        return y

    def _refit(
        self,
        targets: Targets,
        name: str,
        x: Singles,
        inputs: RotatedInputs,
        hessians: list[Singles],
    ) -> Refit:
        # A mesh's encoder has no floating counterpart. It was fitted to this very input.
        (weight, bias), floating = self._parts[name], targets.inputs.pop(name, x)
        if name in targets.outputs:
            residuals = targets.wanted(name, self._parts) - super().affine(name, x, weight, bias)
            return refit(inputs, hessians, residuals.reshape(len(inputs.rows), -1), lambda y: y)
        residuals = (floating - x).reshape(len(inputs.rows), -1)
        return refit(inputs, hessians, residuals, lambda rows: rows @ weight.T)
