"""A native model's shape, and the switches by which the families differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..graph.block_ops import Activation, Rotary
from ..graph.ops import Array


class Attention(NamedTuple):
    """The settings of one block's attention."""

    heads: int
    key_heads: int
    head_width: int
    scale: float
    window: int = 0
    """The sliding window, or 0 for all the tokens so far."""
    rotary: Rotary | None = None
    gated: bool = False
    """Whether its result is multiplied by a gate, which follows the values."""
    normed_values: bool = False
    makes: Literal["qkv", "qk", "q"] = "qkv"
    """Its values may be its keys. Or both may be an earlier block's, from `shared_at`."""
    shared_at: int | None = None
    """Where its keys and values lie among the `side` channels, if other blocks have them too."""

    @property
    def widths(self) -> list[int]:
        """Those of the outputs of its first affine map."""
        queries, keys = self.heads * self.head_width, self.key_heads * self.head_width
        return [queries, keys, keys][: len(self.makes)] + [queries] * self.gated


class BindingMemory(NamedTuple):
    """A block that has the gated delta rule, or Mamba-2's state, in the place of attention."""

    heads: int
    key_heads: int
    key_width: int
    value_width: int
    taps: int
    corrects: bool
    """True for the delta rule."""

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_width

    @property
    def values(self) -> int:
        return self.heads * self.value_width

    @property
    def widths(self) -> list[int]:
        convolved = 2 * self.keys + self.values
        if self.corrects:
            return [convolved, self.values, self.heads, self.heads]
        return [self.values, convolved, self.heads]


class ShortConvolution(NamedTuple):
    """A block that has a gated convolution in the place of attention, as LFM2's do."""

    width: int
    taps: int

    @property
    def widths(self) -> list[int]:
        return [self.width] * 3


Mixer = Attention | BindingMemory | ShortConvolution


class Mixture(NamedTuple):
    """The settings of the blocks that have experts."""

    experts: int
    chosen: int
    neurons: int
    among_all: bool = False
    """Whether the router's softmax is of every expert's score, and not only the chosen ones'."""


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    context: int
    width: int
    intermediate_size: int
    """The most neurons that any block's own MLP has."""
    attention: Sequence[Mixer]
    activation: Activation
    epsilon: float
    gated: bool = True
    centred: bool = False
    """Whether a norm takes the mean out, as LayerNorm does."""
    norm_offset: float = 0.0
    """Added to every norm's stored weights, but for the norm after a binding memory."""
    parallel: bool = False
    """Whether the MLP reads the block's input, and not the result of its attention."""
    embedding_scale: float = 1.0
    mixture: Mixture | None = None
    neuron_limit: float | None = None
    """What gpt-oss holds a neuron's two inputs to. It also adds 1 to the second."""
    logit_limit: float | None = None
    """The logits are brought within this by tanh."""
    block_inputs: int = 0
    """So many channels of a token's embedding are for each block alone, as in Gemma 4."""
    side: int = 0
    """The residual stream has so many more channels: those inputs, and shared keys and values."""

    @property
    def embedding_width(self) -> int:
        return self.width + self.block_inputs * len(self.attention)


class Part(NamedTuple):
    weight: Array
    bias: Array | None = None


Parts = Mapping[str, Part]
"""A block's parts, by what they do. A part that a family lacks is left out."""
ROUTER = "router"
AFFINE_MAPS = ("qkv", "out", "encoder", "decoder", ROUTER, "up", "down", "side gate", "side out")
"""The parts of a block that are quantised as matrices, in the order in which it applies them."""
EXPERT_MAPS = ("expert up", "expert down")
"""A block's parts give an expert's under these names and its number, but do not list them."""


def expert_parts(parts: Parts, number: int) -> Parts:
    return {name: parts[f"{name} {number}"] for name in EXPERT_MAPS}
