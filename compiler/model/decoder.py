"""The native model, written once against `BlockOps`. Families differ by its switches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..graph.block_ops import Activation, BlockOps, Rotary
from ..graph.ops import Array, Value


class Attention(NamedTuple):
    """Of one block."""

    scale: float
    window: int
    """0 for all the tokens so far."""
    rotary: Rotary | None


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    context: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_width: int
    attention: list[Attention]
    activation: Activation
    epsilon: float
    gated: bool = True
    centred: bool = False
    """Whether a norm takes the mean out, as LayerNorm does."""
    norm_offset: float = 0.0
    """Added to every norm's stored weights."""
    parallel: bool = False
    """Whether the MLP reads the block's input, and not the result of its attention."""
    embedding_scale: float = 1.0


class Part(NamedTuple):
    weight: Array
    bias: Array | None = None


Parts = Mapping[str, Part]
"""By what they do. A part that a family lacks is left out."""


def entry(ops: BlockOps, a: Architecture, parts: Parts, embedding: Value) -> Value:
    x = ops.rescale(embedding, np.full(a.width, a.embedding_scale, np.float32))
    return ops.add(x, ops.position(x, parts["positions"].weight)) if "positions" in parts else x


def block(ops: BlockOps, a: Architecture, index: int, parts: Parts, x: Value) -> Value:
    """What the block adds to `x`. A plan may give it a mesh, or fewer neurons, or no MLP."""

    def norm(name: str, x: Value, groups: int = 1) -> Value:
        return normed(ops, a, parts[name], x, groups) if name in parts else x

    def affine(name: str, x: Value) -> Value:
        return ops.affine(name, x, *parts[name])

    def attention(seen: Value) -> Value:
        scale, window, rotary = a.attention[index]
        queries, keys = a.heads * a.head_width, a.key_heads * a.head_width
        all_three = affine("qkv", seen)
        q = norm("query_norm", ops.channels(all_three, 0, queries), a.heads)
        k = norm("key_norm", ops.channels(all_three, queries, queries + keys), a.key_heads)
        v = ops.channels(all_three, queries + keys, queries + 2 * keys)
        if rotary is not None:
            q, k = ops.turn(q, a.head_width, rotary), ops.turn(k, a.head_width, rotary)
        return affine("out", ops.attend(q, k, v, a.heads, scale, window))

    def mesh(seen: Value) -> Value:
        return affine("decoder", ops.remember(affine("encoder", seen)))

    mixing = mesh if "encoder" in parts else attention
    attended = norm("attended_norm", mixing(norm("attention_norm", x)))
    if "up" not in parts:
        return attended

    neurons = parts["down"].weight.shape[1]
    up = affine("up", norm("mlp_norm", x if a.parallel else ops.add(x, attended)))
    times = ops.channels(up, neurons, 2 * neurons) if a.gated else None
    hidden = ops.activate(ops.channels(up, 0, neurons), a.activation, times)
    return ops.add(attended, norm("down_norm", affine("down", hidden)))


def normed(ops: BlockOps, a: Architecture, norm: Part, x: Value, groups: int = 1) -> Value:
    x = ops.standardise(x, len(norm.weight), a.epsilon, a.centred)
    return ops.rescale(x, np.tile(norm.weight + a.norm_offset, groups), norm.bias)
