"""A mesh in training: the numbers that the optimiser moves, and the weights that they stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...compiler import Mesh
from ...compiler.graph.arrays import ArrayOps
from ...compiler.graph.ops import Array
from ...compiler.mesh.features import FIRST_TOKEN_PATH, FORMS
from ...runtime.format.ir import MAX_GAIN
from ..hosts import Host
from ..linear.gram import Floats, floored
from ..linear.window_stats import token_sizes, with_weights

Latent = dict[str, Array]

ACTIVATION_UNIT = 0.05
"""The step size of a bias inside a mesh, where values are near 1."""
STEP_IN_SPREADS = {2: 1.22, 3: 0.65, 4: 0.353, 5: 0.192, 6: 0.105, 7: 0.057}
"""The step with the least squared error for Gaussian weights, on `2^bits - 1` levels."""


@dataclass(frozen=True)
class WeightGrid:
    """The values that the compiler keeps exactly: an integer, a row's step, a column's gain."""

    bits: int
    gains: list[int]
    steps: Floats
    """[rows, 1]"""

    @classmethod
    def chosen_for(cls, weight: Floats, bits: int) -> "WeightGrid":
        columns = floored(token_sizes(weight.T), 1 / 16)
        gains = np.log2(columns / np.median(columns)).round().astype(int)
        gains = np.minimum(gains - gains.min(), MAX_GAIN)
        spreads = floored(token_sizes(np.ldexp(weight, -gains)), 1e-6)[:, None]
        return cls(bits, gains.tolist(), spreads * STEP_IN_SPREADS.get(bits, 2.0 ** (3 - bits)))

    @classmethod
    def under(cls, weight: Floats, bits: int, gains: list[int]) -> "WeightGrid":
        """The grid that `weight` is already on."""
        peaks = floored(np.abs(np.ldexp(weight, np.negative(gains))).max(1, keepdims=True), 1e-9)
        return cls(bits, gains, peaks / (2 ** (bits - 1) - 1))

    @property
    def cells(self) -> Floats:
        return np.asarray(np.ldexp(self.steps, self.gains))


def units_of(mesh: Mesh) -> dict[str, Any]:
    """Each weight's usual size, from its row and its column: a rate is a share of this."""
    units: dict[str, Any] = {}
    for key, weight in mesh.weights.items():
        if weight.ndim == 2:
            rows, columns = floored(token_sizes(weight), 0.1), floored(token_sizes(weight.T), 0.1)
            usual = np.outer(rows, columns / token_sizes(columns))
            units[key] = usual if weight.any() else ACTIVATION_UNIT
        else:
            units[key] = ACTIVATION_UNIT
    outputs = mesh.weights.get("D", mesh.weights["b"][:, None])
    sizes = token_sizes(outputs) if outputs.any() else np.full(mesh.width, ACTIVATION_UNIT)
    return units | {key: floored(sizes, 1.0) for key in ("b", "b_first") if key in units}


class Learner:
    """Trains any mesh. One that is quantised stays so, by straight-through rounding.

    The first token's path stays as it is, since its huge input would magnify any step.
    """

    def __init__(self, host: Host, mesh: Mesh, units: Mapping[str, Any] | None = None) -> None:
        self.host, self._mesh = host, mesh
        units = units_of(mesh) | dict(units or {})
        weights = {key: w for key, w in mesh.weights.items() if key not in FIRST_TOKEN_PATH}
        self._fixed = {key: host.array(w) for key, w in mesh.weights.items() if key not in weights}
        self._units = {key: host.array(units[key]) for key in weights}
        self._grids: dict[str, WeightGrid] = {}
        self._cells: dict[str, Array] = {}

        # With the input centred, a change to E leaves the coordinates' mean where it was.
        self._centre = None
        if "b_first" in weights and mesh.samples is not None and mesh.samples.shape[1] > 1:
            later = mesh.samples[:, 1:].astype(float)
            centre = ArrayOps().normalise(later, later).mean((0, 1))
            self._centre, weights["c"] = host.array(centre), weights["c"] - weights["E"] @ centre

        if mesh.precision.get("on_grid"):
            random = np.random.default_rng(0)
            for key, bits in mesh.precision["weight_bits"].items():
                if key in self._fixed:
                    continue
                gains = mesh.precision.get("gains", {}).get(key) or [0] * weights[key].shape[1]
                self._use(key, grid := WeightGrid.under(weights[key], bits, gains))
                # From the middle of its cell, no weight would reach another in a short training.
                nudges = random.uniform(-0.45, 0.45, weights[key].shape) * grid.cells
                at_peak = np.abs(weights[key]) > (2 ** (bits - 1) - 1.5) * grid.cells
                weights[key] = weights[key] + np.where(at_peak, 0, nudges)
        self.latent: Latent = {key: host.array(weights[key] / units[key]) for key in weights}

    def quantise(self, bits: Mapping[str, int]) -> None:
        """From now on, train these matrices at so many bits."""
        weights = self.mesh().weights
        for key, count in bits.items():
            self._use(key, WeightGrid.chosen_for(weights[key], count))

    def weights(self, latent: Latent, rounding: bool = True) -> Latent:
        weights = {key: latent[key] * unit for key, unit in self._units.items()}
        for key in self._grids if rounding else ():
            weights[key] = self._snapped(key, weights[key])
        if self._centre is not None:
            weights["c"] = weights["c"] + weights["E"] @ self._centre
        return weights

    def update(self, weights: Latent, x: Array, fast: bool = False) -> Array:
        """`y^ - x`. With `fast`, in the type of the host's fast products, and without the first
        token's path.
        """
        u = x / self._mesh.scale
        if fast:
            u = self.host.for_products(u)
            weights = {key: self.host.for_products(w) for key, w in weights.items()}
        else:
            weights = weights | self._fixed
        form = FORMS[self._mesh.features]
        return form.update(ArrayOps(self.host.xp), weights, u) * self._mesh.scale

    def mesh(self) -> Mesh:
        weights = {key: self.host.numpy(w) for key, w in self.weights(self.latent).items()}
        mesh = with_weights(self._mesh, self._mesh.features, **self._mesh.weights | weights)
        if not self._grids:
            return mesh
        bits = {key: grid.bits for key, grid in self._grids.items()}
        trained = {
            "on_grid": True,
            "weight_bits": mesh.precision.get("weight_bits", {}) | bits,
            "gains": {key: grid.gains for key, grid in self._grids.items()},
        }
        return replace(mesh, precision=mesh.precision | trained)

    def _use(self, key: str, grid: WeightGrid) -> None:
        self._grids[key], self._cells[key] = grid, self.host.array(grid.cells)

    def _snapped(self, key: str, weight: Array) -> Array:
        xp, top = self.host.xp, 2 ** (self._grids[key].bits - 1) - 1
        levels = xp.clip(weight / self._cells[key], -top, top)
        fixed = self.host.constant(levels)
        # The compiler finds a row's step from its largest weight, so that one must be at the top.
        largest = xp.amax if hasattr(xp, "amax") else xp.max
        shrink = xp.clip(largest(xp.abs(fixed), -1)[:, None] / top, 1e-6, None)
        return (levels - fixed + xp.round(fixed / shrink) * shrink) * self._cells[key]
