"""The native model, written once against `BlockOps`. Families differ by its switches."""

from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from ..graph.block_ops import ACTIVATIONS, HALF, SILU, Attending, BlockOps, Experts
from ..graph.ops import Array, Value
from .architecture import (
    EXPERT_MAPS,
    ROUTER,
    Architecture,
    Attention,
    BindingMemory,
    Part,
    Parts,
    ShortConvolution,
    expert_parts,
)


def entry(ops: BlockOps, a: Architecture, parts: Parts, embedding: Value) -> Value:
    x = ops.rescale(embedding, np.full(a.embedding_width, a.embedding_scale, np.float32))
    if shared := a.width + a.side - a.embedding_width:
        x = ops.concatenate([x, _zeros(ops, embedding, shared)])
    return ops.add(x, ops.position(x, parts["positions"].weight)) if "positions" in parts else x


def block(ops: BlockOps, a: Architecture, index: int, parts: Parts, x: Value) -> Value:
    """What the block adds to `x`. A plan may give it a mesh, or fewer neurons, or no MLP."""
    return _Block(ops, a, parts).update(index, x)


def expert(a: Architecture, ops: BlockOps, parts: Parts, x: Value) -> Value:
    return _Block(ops, a, parts).mlp(x, *EXPERT_MAPS)


def head_input(ops: BlockOps, a: Architecture, parts: Parts, x: Value) -> Value:
    return normed(ops, a, parts["norm"], ops.channels(x, 0, a.width) if a.side else x)


def limited(ops: BlockOps, a: Architecture, logits: Value, count: int) -> Value:
    """The model's logits, from so many outputs of its head."""
    if not a.logit_limit:
        return logits
    limit = np.full(count, a.logit_limit, np.float32)
    return ops.rescale(ops.sigmoid(ops.rescale(logits, 2 / limit)), 2 * limit, -limit)


def normed(ops: BlockOps, a: Architecture, norm: Part, x: Value, groups: int = 1) -> Value:
    x = ops.rms_norm(x, len(norm.weight), a.epsilon, a.centred)
    return ops.rescale(x, np.tile(norm.weight + a.norm_offset, groups), norm.bias)


def _zeros(ops: BlockOps, like: Value, count: int) -> Value:
    return ops.repeat(ops.rescale(ops.channels(like, 0, 1), np.zeros(1, np.float32)), count)


class _Block:
    def __init__(self, ops: BlockOps, a: Architecture, parts: Parts) -> None:
        self.ops, self.a, self.parts = ops, a, parts
        self.side: Value = None
        self.shared: tuple[int, int, Value] | None = None
        """What the block adds to the side channels: its start, its end and its value."""

    def update(self, index: int, x: Value) -> Value:
        ops, a, parts = self.ops, self.a, self.parts
        if a.side:
            x, self.side = self.split(x, a.width, a.side)
        update = self.norm("attended_norm", self.mixed(index, self.norm("attention_norm", x)))
        if "up" in parts or ROUTER in parts:
            update = ops.add(update, self.fed_forward(x if a.parallel else ops.add(x, update)))
        if a.block_inputs:
            own = ops.channels(self.side, index * a.block_inputs, (index + 1) * a.block_inputs)
            gated = ops.activate(self.affine("side gate", ops.add(x, update)), a.activation, own)
            update = ops.add(update, self.norm("side_norm", self.affine("side out", gated)))
        if "scale" in parts:
            scale = np.repeat(parts["scale"].weight, a.width)
            update = ops.add(ops.rescale(update, scale), ops.rescale(x, scale - 1))
        return self.with_side(update) if a.side else update

    def with_side(self, update: Value) -> Value:
        start, end, shared = self.shared or (0, 0, None)
        before, after = (
            [_zeros(self.ops, self.side, n)] if n else [] for n in (start, self.a.side - end)
        )
        return self.ops.concatenate([update, *before, *[shared] * bool(end), *after])

    def norm(self, name: str, x: Value, groups: int = 1) -> Value:
        return normed(self.ops, self.a, self.parts[name], x, groups) if name in self.parts else x

    def affine(self, name: str, x: Value) -> Value:
        return self.ops.affine(name, x, *self.parts[name])

    def split(self, x: Value, *widths: int) -> list[Value]:
        return [self.ops.channels(x, *ends) for ends in pairwise(accumulate(widths, initial=0))]

    def vector(self, name: str) -> Array:
        return self.parts[name].weight

    def mixed(self, index: int, seen: Value) -> Value:
        """The half of the block that looks at earlier tokens."""
        if "encoder" in self.parts:
            return self.affine("decoder", self.ops.remember(self.affine("encoder", seen)))
        own = self.a.attention[index]
        given = self.split(self.affine("qkv", seen), *own.widths)
        del seen  # On calibration text, it takes much memory.
        if isinstance(own, Attention):
            mixed = self.attention(own, given)
        elif isinstance(own, ShortConvolution):
            mixed = self.short_convolution(own, *given)
        else:
            mixed = self.delta_net(own, *given) if own.corrects else self.mamba(own, *given)
        del given
        return self.affine("out", mixed)

    def attention(self, own: Attention, given: list[Value]) -> Value:
        ops, keys = self.ops, own.key_heads * own.head_width

        def placed(x: Value) -> Value:
            return x if own.rotary is None else ops.rope(x, own.head_width, own.rotary)

        q = self.norm("query_norm", given[0], own.heads)
        if own.makes == "q":
            at = own.shared_at or 0
            k, v = (ops.channels(self.side, start, start + keys) for start in (at, at + keys))
            q = placed(q)
        else:
            k, v = self.norm("key_norm", given[1], own.key_heads), given[len(own.makes) - 1]
            q, k = placed(q), placed(k)
            v = ops.rms_norm(v, own.head_width, self.a.epsilon, False) if own.normed_values else v
            if own.shared_at is not None:
                self.shared = own.shared_at, own.shared_at + 2 * keys, ops.concatenate([k, v])
        sinks = self.vector("sinks") if "sinks" in self.parts else None
        mixed = ops.attend(q, k, v, Attending(own.heads, own.scale, own.window, sinks))
        return ops.sigmoid(given[-1], mixed) if own.gated else mixed

    def convolved(self, x: Value, taps: int, gain: float = 1) -> Value:
        weight, bias = self.parts["convolution"]
        y = self.ops.convolve(x, gain * weight.reshape(-1, taps).T[::-1])
        return y if bias is None else self.ops.rescale(y, np.ones_like(bias), bias)

    def short_convolution(self, own: ShortConvolution, b: Value, c: Value, x: Value) -> Value:
        y = self.convolved(self.ops.activate(b, HALF, x), own.taps, 2)
        return self.ops.rescale(self.ops.activate(c, HALF, y), np.full(own.width, 2, np.float32))

    def steps_and_rates(self, own: BindingMemory, x: Value) -> tuple[Value, Value]:
        ops, ones = self.ops, np.ones(own.heads, np.float32)
        steps = ops.softplus(ops.rescale(x, ones, self.vector("rate_bias")))
        return steps, ops.rescale(steps, np.exp(self.vector("log_rates")))

    def delta_net(
        self, own: BindingMemory, together: Value, gate: Value, writes: Value, times: Value
    ) -> Value:
        """Qwen3.5's gated delta rule."""
        ops, a = self.ops, self.a
        together = ops.activate(self.convolved(together, own.taps), a.activation)
        q, k, v = self.split(together, own.keys, own.keys, own.values)
        _, rates = self.steps_and_rates(own, times)
        recalled = ops.delta_rule(q, k, v, rates, ops.sigmoid(writes), own.key_heads)
        # The queries should be shorter, by the root of their width. Only the epsilon sees that.
        recalled = ops.rms_norm(recalled, own.value_width, a.epsilon * own.key_width, False)
        gains = np.tile(self.vector("recalled_norm"), own.heads)
        return ops.activate(gate, SILU, ops.rescale(recalled, gains))

    def mamba(self, own: BindingMemory, gate: Value, together: Value, times: Value) -> Value:
        ops, a = self.ops, self.a
        together = ops.activate(self.convolved(together, own.taps), a.activation)
        v, k, q = self.split(together, own.values, own.keys, own.keys)
        steps, rates = self.steps_and_rates(own, times)
        recalled = ops.delta_rule(q, k, v, rates, steps, own.key_heads, corrects=False)
        direct = ops.rescale(v, np.repeat(self.vector("skip"), own.value_width))
        gated = ops.activate(gate, SILU, ops.add(recalled, direct))
        unit = ops.rms_norm(gated, own.values // own.key_heads, a.epsilon, False)
        return ops.rescale(unit, self.vector("recalled_norm"))

    def fed_forward(self, x: Value) -> Value:
        """The half of the block that takes each token alone: its MLP, its experts, or both."""
        ops, parts = self.ops, self.parts
        seen, results, gate = self.norm("mlp_norm", x), [], None
        if ROUTER in parts:
            mixed, gate = self.mixture(x, seen)
            results.append(self.norm("mixed_norm", mixed))
        del x
        if "up" in parts:
            results.append(self.norm("shared_norm", self.mlp(seen, "up", "down", gate)))
        return self.norm("down_norm", ops.add(*results) if results[1:] else results[0])

    def mixture(self, x: Value, seen: Value) -> tuple[Value, Value | None]:
        """The experts' sum; and the MLP's gate, if the router has one more row for that."""
        ops, a, parts, gate = self.ops, self.a, self.parts, None
        assert a.mixture
        count, own_norms = a.mixture.experts, "router_norm" in parts
        scores = self.affine(ROUTER, self.norm("router_norm", x) if own_norms else seen)
        if len(parts[ROUTER].weight) > count:
            scores, gate = self.split(scores, count, 1)
        weights = ops.route(scores, a.mixture.chosen, a.mixture.among_all)
        experts = Experts(partial(expert_parts, parts), partial(expert, a))
        seen = self.norm("experts_norm", x) if own_norms else seen
        return ops.experts(seen, weights, experts), gate

    def mlp(self, x: Value, first: str, second: str, gate: Value | None = None) -> Value:
        ops, a, neurons = self.ops, self.a, self.parts[second].weight.shape[1]
        up = self.affine(first, x)
        times = ops.channels(up, neurons, 2 * neurons) if a.gated else None
        up = ops.channels(up, 0, neurons)
        if a.neuron_limit:
            up, times = self.held(up, times, np.full(neurons, a.neuron_limit, np.float32))
        hidden = ops.activate(up, a.activation, times)
        del up, times
        if gate is not None:
            hidden = ops.sigmoid(ops.repeat(gate, neurons), hidden)
        return self.affine(second, hidden)

    def held(self, up: Value, times: Value, limit: Array) -> tuple[Value, Value]:
        """`min(up, limit)`, and `1 + clip(times, -limit, limit)`."""
        ops, ones = self.ops, np.ones_like(limit)

        def below(x: Value, most: Array) -> Value:
            return ops.activate(ops.rescale(x, -ones, most), ACTIVATIONS["relu"])

        above_least = below(below(times, limit), 2 * limit)
        return ops.rescale(below(up, limit), -ones, limit), ops.rescale(
            above_least, ones, 1 - limit
        )
