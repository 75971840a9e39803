"""The native model, written once against `BlockOps`. Families differ by its switches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..graph.block_ops import SILU, Activation, BlockOps, Rotary
from ..graph.ops import Array, Value


class Attention(NamedTuple):
    """The settings of one block's attention."""

    scale: float
    window: int
    """The sliding window, or 0 for all the tokens so far."""
    rotary: Rotary | None


class DeltaNet(NamedTuple):
    """The settings of a block that has the gated delta rule in the place of attention."""

    heads: int
    key_heads: int
    key_width: int
    value_width: int
    taps: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_width

    @property
    def values(self) -> int:
        return self.heads * self.value_width


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    context: int
    width: int
    intermediate_size: int
    heads: int
    key_heads: int
    head_width: int
    attention: Sequence[Attention | DeltaNet]
    activation: Activation
    epsilon: float
    gated: bool = True
    centred: bool = False
    """Whether a norm takes the mean out, as LayerNorm does."""
    norm_offset: float = 0.0
    """Added to every norm's stored weights, but for the norm after the gated delta rule."""
    attention_gated: bool = False
    """Whether attention's result is multiplied by a gate, which follows the values."""
    parallel: bool = False
    """Whether the MLP reads the block's input, and not the result of its attention."""
    embedding_scale: float = 1.0


class Part(NamedTuple):
    weight: Array
    bias: Array | None = None


Parts = Mapping[str, Part]
"""A block's parts, by what they do. A part that a family lacks is left out."""
AFFINE_MAPS = ("qkv", "out", "encoder", "decoder", "up", "down")
"""The parts of a block that are quantised as matrices, in the order in which it applies them."""


def entry(ops: BlockOps, a: Architecture, parts: Parts, embedding: Value) -> Value:
    x = ops.rescale(embedding, np.full(a.width, a.embedding_scale, np.float32))
    return ops.add(x, ops.position(x, parts["positions"].weight)) if "positions" in parts else x


def block(ops: BlockOps, a: Architecture, index: int, parts: Parts, x: Value) -> Value:
    """What the block adds to `x`. A plan may give it a mesh, or fewer neurons, or no MLP."""

    def norm(name: str, x: Value, groups: int = 1) -> Value:
        return normed(ops, a, parts[name], x, groups) if name in parts else x

    def affine(name: str, x: Value) -> Value:
        return ops.affine(name, x, *parts[name])

    def attention(seen: Value, scale: float, window: int, rotary: Rotary | None) -> Value:
        queries, keys = a.heads * a.head_width, a.key_heads * a.head_width
        widths = queries, keys, keys, *[queries] * a.attention_gated
        q, k, v, *gate = _split(ops, affine("qkv", seen), *widths)
        q, k = norm("query_norm", q, a.heads), norm("key_norm", k, a.key_heads)
        if rotary is not None:
            q, k = ops.rope(q, a.head_width, rotary), ops.rope(k, a.head_width, rotary)
        mixed = ops.attend(q, k, v, a.heads, scale, window)
        return ops.sigmoid(gate[0], mixed) if gate else mixed

    seen, own = norm("attention_norm", x), a.attention[index]
    if "encoder" in parts:
        mixed = affine("decoder", ops.remember(affine("encoder", seen)))
    elif isinstance(own, DeltaNet):
        mixed = affine("out", _delta_net(ops, a, own, parts, affine("qkv", seen)))
    else:
        mixed = affine("out", attention(seen, *own))
    attended = norm("attended_norm", mixed)
    del seen, mixed  # On calibration text, each of these takes much memory.
    if "up" not in parts:
        return attended

    neurons = parts["down"].weight.shape[1]
    up = affine("up", norm("mlp_norm", x if a.parallel else ops.add(x, attended)))
    times = ops.channels(up, neurons, 2 * neurons) if a.gated else None
    hidden = ops.activate(ops.channels(up, 0, neurons), a.activation, times)
    del up, times
    return ops.add(attended, norm("down_norm", affine("down", hidden)))


def _delta_net(ops: BlockOps, a: Architecture, own: DeltaNet, parts: Parts, x: Value) -> Value:
    """Qwen3.5's gated delta rule, between its two affine maps."""
    three = own.keys, own.keys, own.values
    together, gate, writes, rates = _split(ops, x, sum(three), own.values, own.heads, own.heads)
    taps = parts["convolution"].weight.reshape(-1, own.taps).T[::-1]
    q, k, v = _split(ops, ops.activate(ops.convolve(together, taps), a.activation), *three)
    rates = ops.rescale(rates, np.ones(own.heads, np.float32), parts["rate_bias"].weight)
    rates = ops.rescale(ops.softplus(rates), np.exp(parts["log_rates"].weight))
    recalled = ops.delta_rule(q, k, v, rates, ops.sigmoid(writes), own.key_heads)
    # The queries should be shorter, by the root of their width. Only the norm's epsilon sees that.
    recalled = ops.rms_norm(recalled, own.value_width, a.epsilon * own.key_width, False)
    gains = np.tile(parts["recalled_norm"].weight, own.heads)
    return ops.activate(gate, SILU, ops.rescale(recalled, gains))


def _split(ops: BlockOps, x: Value, *widths: int) -> list[Value]:
    return [ops.channels(x, *ends) for ends in pairwise(accumulate(widths, initial=0))]


def normed(ops: BlockOps, a: Architecture, norm: Part, x: Value, groups: int = 1) -> Value:
    x = ops.rms_norm(x, len(norm.weight), a.epsilon, a.centred)
    return ops.rescale(x, np.tile(norm.weight + a.norm_offset, groups), norm.bias)
