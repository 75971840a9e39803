"""Runs one block on the calibration passages, and quantises each affine map as it comes to it."""

from collections.abc import Mapping

import numpy as np

from ..graph.calibrating import CalibratingArrays
from ..graph.ops import Array, Singles
from ..quantise.affine import Calibration, QuantisedAffine, quantise_affine
from ..quantise.hessian import RotatedInputs, column_norms
from ..quantise.refit import refit
from .decoder import Parts
from .plan import Map, Plan, Weighting
from .targets import Targets

SMOOTHED_BITS, SMOOTHINGS = (5, 8), (0.75, 0.5)
"""The fewer bits that the weights have, the more of the outliers are left to the activations."""
SMOOTHED_PASSAGES = 32
"""The keys are smoothed by no more than so many."""


class BlockQuantiser(CalibratingArrays):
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
        self.attended = queries[:SMOOTHED_PASSAGES].copy(), keys[:SMOOTHED_PASSAGES].copy()
        return super().attend(queries, keys, values, heads, scale, window)

    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        plan, targets, which = self._plan, self._targets, Map(name, self._index)
        bits = plan.bits_of(which, len(weight))
        first, output_hessian = self._weightings.get(name) or plan.weighting(which)
        smoothing = float(np.interp(bits.mean(), SMOOTHED_BITS, SMOOTHINGS))
        norms = column_norms(weight, unit_rows=plan.sensitivities is not None)
        residuals = None if targets is None else self._residuals(targets, name, x)
        # Nothing else reads the MLP's neurons, which are the widest input.
        spent = targets is not None and name == "down"
        inputs = RotatedInputs.of(x, norms, first, smoothing, overwrite=spent)
        hessians = inputs.hessians() if plan.error_feedback else []
        calibration = Calibration.of(inputs, hessians)
        change = None if residuals is None else refit(inputs, hessians, *residuals)
        del residuals, hessians
        quantised = quantise_affine(
            weight, bits, plan.codebook, calibration, output_hessian, change
        )
        self.maps[name] = quantised
        if targets is None:
            return super().affine(name, x, weight, bias)
        y = self.when_needed(name, quantised.outputs(inputs, weight, bias))
        targets.record(name, self._parts, y)
        return y

    def _residuals(self, targets: Targets, name: str, x: Singles) -> tuple[Singles, Singles | None]:
        """What the map's outputs lack; or what its inputs lack, and the weight."""
        weight, bias = self._parts[name]
        if name in targets.outputs:
            made = super().affine(name, x, weight, bias)
            return np.subtract(targets.wanted(name, self._parts), made, out=made), None
        # A mesh's encoder has no floating counterpart. It was fitted to this very input.
        return targets.inputs.pop(name, x) - x, weight
