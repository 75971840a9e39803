"""What the quantiser is told to do. `compile` makes a uniform plan, and `sizing` makes the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from ..graph.ops import Singles
from ..quantise.affine import Calibration
from ..quantise.codebook import TRELLIS, Bits, Codebook
from ..quantise.hessian import FirstToken
from . import native
from .architecture import EXPERT_MAPS, ROUTER, Parts
from .targets import Targets


class Map(NamedTuple):
    """One affine map of the model."""

    name: str
    block: int | None = None

    @property
    def of_experts(self) -> bool:
        """Such a map stands for one matrix of each of a block's experts."""
        return self.name in EXPERT_MAPS

    def __str__(self) -> str:
        return self.name if self.block is None else f"block {self.block} {self.name}"


HEAD, EMBEDDING = Map("head"), Map("embedding")
ROUTER_BITS = 16
"""For a router's weights and its activations, since a small error can change a token's experts."""


class Weighting(NamedTuple):
    """How much each of a map's errors matters to the logits."""

    first: FirstToken = FirstToken()
    output_hessian: Singles | None = None
    """The second moments of the outputs' gradients, for YAQA. Without them, GPTQ is used."""


LIKE_ANY_TOKEN = Weighting(FirstToken(1, own_bias=False))
"""For a map that does not single out a text's first token."""


class Sensitivities(Protocol):
    """What a backward pass through the floating model has found."""

    def weighting(self, which: Map) -> Weighting:
        """For a map of a block."""

    def calibration(self, which: Map) -> Calibration:
        """For the head or the embedding, which are then quantised before the blocks."""


class MeshToFit(Protocol):
    """A mesh that is fitted when the quantiser reaches it, and is then quantised as a block is."""

    @property
    def blocks(self) -> range: ...

    def fit(
        self, parts: Parts, x: Singles, targets: Targets, update: Singles
    ) -> tuple[Parts, dict[str, Weighting]]:
        """Gives the first block's parts with the mesh among them, and its new maps' weightings.

        `x` is the quantised model's input, and `update` is what the floating blocks add to theirs.
        """


@dataclass(frozen=True)
class Plan:
    bits: int | Mapping[Map, Bits] = 8
    """Those of every weight; or those of each row of each map, or of each expert."""
    activation_bits: int | None = None
    """With None, activations have 8 bits, and a massive token has 16."""
    error_feedback: bool = True
    sensitivities: Sensitivities | None = None
    """With these, each map is also refitted to the inputs that the quantised model gives it."""
    meshes: Sequence[MeshToFit] = ()
    """They need `sensitivities`."""
    codebook: Codebook = TRELLIS

    def bits_of(self, which: Map, rows: int, expert: int = 0) -> Bits:
        if which.name == ROUTER:
            return np.full(rows, ROUTER_BITS)
        if not isinstance(self.bits, Mapping):
            return np.full(rows, self.bits)
        return np.full(rows, self.bits[which][expert]) if which.of_experts else self.bits[which]

    def weighting(self, which: Map) -> Weighting:
        if which.of_experts or which.name == ROUTER:
            return LIKE_ANY_TOKEN
        return Weighting() if self.sensitivities is None else self.sensitivities.weighting(which)


def slices_of(bits: Bits) -> list[slice]:
    """Cut the vocabulary into stages, each of which has one number of bits."""
    edges = [0, *(np.flatnonzero(np.diff(bits)) + 1).tolist(), len(bits)]
    return [
        slice(at, min(at + native.SLICE_ROWS, stop))
        for start, stop in pairwise(edges)
        for at in range(start, stop, native.SLICE_ROWS)
    ]
