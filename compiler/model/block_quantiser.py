"""Runs one block on the calibration passages, and quantises each affine map as it comes to it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..graph.block_ops import Attending, Experts
from ..graph.calibrating import CalibratingArrays
from ..graph.ops import Array, Singles
from ..quantise.affine import Calibration, QuantisedAffine, quantise_affine
from ..quantise.hessian import RotatedInputs, column_norms
from ..quantise.refit import refit
from .architecture import ROUTER, Parts
from .plan import Map, Plan, Weighting
from .targets import Targets

SMOOTHED_BITS, SMOOTHINGS = (5, 8), (0.75, 0.5)
"""The fewer bits that the weights have, the more of the outliers are left to the activations."""
SMOOTHED_PASSAGES = 32
"""The keys are smoothed by no more than so many."""
LEAST_EXPERT_TOKENS = 128
"""An expert with fewer is also calibrated on the tokens that came nearest to choosing it."""

Maps = dict[str, QuantisedAffine]


class BlockQuantiser(CalibratingArrays):
    """Given sensitivities, it computes what the quantised block will. Otherwise it is floating."""

    def __init__(
        self,
        plan: Plan,
        index: int,
        parts: Parts,
        targets: Targets | None,
        weightings: Mapping[str, Weighting],
        keep_expert: Callable[[int, Parts, Maps], None] = lambda *_: None,
        expert: int = 0,
    ) -> None:
        """`weightings` are those of a mesh's maps, which the plan does not know. Each expert goes
        to `keep_expert` once it is quantised. `expert` is its number, if `parts` are one's."""
        self._keep_expert, self._expert = keep_expert, expert
        self._plan, self._index, self._parts = plan, index, parts
        self._targets, self._weightings = targets, weightings
        self.maps: Maps = {}
        self.attended: tuple[Singles, Singles] | None = None
        """The queries and the keys, if the block has attention."""

    def attend(self, queries: Array, keys: Array, values: Array, how: Attending) -> Array:
        self.attended = queries[:SMOOTHED_PASSAGES].copy(), keys[:SMOOTHED_PASSAGES].copy()
        return super().attend(queries, keys, values, how)

    def route(self, scores: Array, chosen: int, among_all: bool) -> Array:
        self._margins = scores - np.partition(scores, -chosen)[..., -chosen, None]
        return super().route(scores, chosen, among_all)

    def routed(self, weights: Array) -> Iterator[tuple[int, tuple[Array, ...]]]:
        """Every expert has tokens. Those that it only borrows have no weight for it."""
        for number, margins in enumerate(self._margins.reshape(-1, weights.shape[-1]).T):
            count = max(np.count_nonzero(margins >= 0), LEAST_EXPERT_TOKENS)
            nearest = np.sort(np.argsort(-margins, kind="stable")[:count])
            yield number, np.unravel_index(nearest, weights.shape[:-1])

    def expert(self, experts: Experts, number: int, rows: Array) -> Array:
        plan, parts = self._plan, experts.parts(number)
        if len(rows) < rows.shape[1] // 2:  # So few tokens say too little of a Hessian.
            plan = replace(plan, error_feedback=False)
        own = BlockQuantiser(plan, self._index, parts, None, {}, expert=number)
        y = experts.apply(own, parts, rows[None])[0]
        self._keep_expert(number, parts, own.maps)
        return y

    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        plan, which = self._plan, Map(name, self._index)
        targets = None if name == ROUTER else self._targets
        bits = plan.bits_of(which, len(weight), self._expert)
        first, output_hessian = self._weightings.get(name) or plan.weighting(which)
        smoothing = float(np.interp(bits.mean(), SMOOTHED_BITS, SMOOTHINGS))
        norms = column_norms(weight, unit_rows=plan.sensitivities is not None)
        residuals = None if targets is None else self._residuals(targets, name, x)
        # Nothing else reads the MLP's neurons, which are the widest input.
        spent = targets is not None and name == "down"
        inputs = RotatedInputs.of(x, norms, first, smoothing, overwrite=spent)
        hessians = inputs.hessians() if plan.error_feedback and name != ROUTER else []
        change = None if residuals is None else refit(inputs, hessians, *residuals)
        del residuals
        calibration = Calibration.of(inputs, hessians)
        del hessians
        quantised = quantise_affine(
            weight, bits, plan.codebook, calibration, output_hessian, change
        )
        self.maps[name] = quantised
        if plan.sensitivities is None:
            return super().affine(name, x, weight, bias)
        y = self.when_needed(name, quantised.outputs(inputs, weight, bias))
        if targets is not None:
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
