"""What the floating model computes in one block, for the quantised block to be refitted to."""

from ..graph.block_ops import Experts
from ..graph.calibrating import CalibratingArrays
from ..graph.ops import Array, Singles
from .architecture import Parts

NORM_AFTER = {"out": "attended_norm", "decoder": "attended_norm", "down": "down_norm"}
"""These maps add straight to the residual stream, unless the block has this norm after them."""


class Targets(CalibratingArrays):
    """Run the floating block with these operations, and they record what its maps see and make."""

    def __init__(self, shortfall: Singles) -> None:
        self.shortfall = shortfall
        """The floating model's residual stream, less the quantised model's."""
        self.inputs: dict[str, Singles] = {}
        """Those of the maps that are not in `NORM_AFTER`."""
        self.outputs: dict[str, Singles] = {}
        """Only those of the maps in `NORM_AFTER` are kept. The others' are wide."""

    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        y = super().affine(name, x, weight, bias)
        if name in NORM_AFTER:
            self.outputs[name] = y
        else:
            self.inputs[name] = x
        return y

    def expert(self, experts: Experts, number: int, rows: Array) -> Array:
        """An expert is not refitted, since the quantised model gives it other tokens."""
        return CalibratingArrays().expert(experts, number, rows)

    def wanted(self, name: str, parts: Parts) -> Singles:
        """A map that adds to the residual stream should also make up its shortfall."""
        return self.outputs[name] + self.shortfall if _adds(name, parts) else self.outputs[name]

    def record(self, name: str, parts: Parts, made: Singles) -> None:
        """Take account of what the quantised map has made."""
        if _adds(name, parts):
            self.shortfall += self.outputs[name]
            self.shortfall -= made
        self.outputs.pop(name, None)


def _adds(name: str, parts: Parts) -> bool:
    return name in NORM_AFTER and NORM_AFTER[name] not in parts
