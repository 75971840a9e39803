"""A native block's operations on whole sequences, in float32: [sequences, tokens, channels]."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from .arrays import ArrayOps
from .block_ops import (
    MEMORY_SHIFTS,
    Activation,
    Attending,
    Experts,
    Rotary,
    memory_channels,
    sigmoid,
)
from .ops import Array
from .products import cached_bands, product


class BlockArrays:
    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        y = product(x.reshape(-1, x.shape[-1]), weight.T).reshape(*x.shape[:-1], -1)
        return y if bias is None else np.add(y, bias, out=y)

    def channels(self, x: Array, start: int, stop: int) -> Array:
        return x[..., start:stop]

    def repeat(self, x: Array, count: int) -> Array:
        return np.broadcast_to(x, (*x.shape[:-1], count))

    def concatenate(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts, axis=-1)

    def add(self, x: Array, y: Array) -> Array:
        return x + y

    def rescale(self, x: Array, gain: Array, offset: Array | None = None) -> Array:
        return x * gain if offset is None else x * gain + offset

    def rms_norm(self, x: Array, group: int, epsilon: float, centred: bool) -> Array:
        groups = x.reshape(-1, group)
        if centred:
            groups = groups - groups.mean(axis=1, keepdims=True)
        squares = np.einsum("gc,gc->g", groups, groups)[:, None] / group
        return (groups / np.sqrt(squares + epsilon)).reshape(x.shape)

    def activate(self, x: Array, activation: Activation, times: Array | None = None) -> Array:
        y = np.empty(x.shape, x.dtype)
        for some in places_in(x):
            np.multiply(x[some], activation.gate(x[some]), out=y[some])
            if times is not None:
                y[some] *= times[some]
        return y

    def sigmoid(self, x: Array, times: Array | None = None) -> Array:
        return sigmoid(x) if times is None else sigmoid(x) * times

    def softplus(self, x: Array) -> Array:
        return np.logaddexp(0, x)

    def convolve(self, x: Array, taps: Array) -> Array:
        y = x * taps[0]
        for back, weights in enumerate(taps[1:], 1):
            y[:, back:] += x[:, :-back] * weights
        return y

    def delta_rule(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        rates: Array,
        writes: Array,
        key_heads: int,
        corrects: bool = True,
    ) -> Array:
        sequences = zip(queries, keys, values, -np.expm1(-rates), writes, strict=True)
        return np.stack(
            [
                ArrayOps().delta_rule(q, k, v, f, w, key_heads, corrects)
                for q, k, v, f, w in sequences
            ]
        )

    def remember(self, x: Array) -> Array:
        ops = ArrayOps()
        y = ops.zero_first(x)
        for own, shift in zip(memory_channels(x.shape[2]), MEMORY_SHIFTS, strict=True):
            y[..., own] = ops.decay(ops.clip(y[..., own]), shift)
        return y

    def position(self, like: Array, table: Array) -> Array:
        return table[: like.shape[1]]

    def rope(self, x: Array, group: int, rotary: Rotary) -> Array:
        pairs, angles = len(rotary.frequencies), np.outer(range(x.shape[1]), rotary.frequencies)
        sine, cosine = (
            (rotary.amplitude * f(angles)[:, None]).astype(x.dtype) for f in (np.sin, np.cos)
        )
        heads = np.array(x, order="C").reshape(*x.shape[:2], -1, group)
        for own in heads:
            a, b = own[..., :pairs], own[..., pairs : 2 * pairs]
            a[:], b[:] = a * cosine - b * sine, b * cosine + a * sine
        return heads.reshape(x.shape)

    def attend(self, queries: Array, keys: Array, values: Array, how: Attending) -> Array:
        results, width = np.empty(queries.shape, queries.dtype), queries.shape[2] // how.heads
        for at, (q, k, v) in enumerate(by_head(width, queries, keys, values)):
            weights, totals = attention_weights(q, k, how)
            results[at] = by_token(weights @ v / totals)
        return results

    def route(self, scores: Array, chosen: int, among_all: bool) -> Array:
        ranks = np.argsort(np.argsort(-scores, kind="stable"))
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights = shares * (ranks < chosen)
        return weights / (shares if among_all else weights).sum(axis=-1, keepdims=True)

    def experts(self, x: Array, weights: Array, experts: Experts) -> Array:
        y = np.zeros_like(x)
        for number, tokens in self.routed(weights):
            y[tokens] += weights[*tokens, number, None] * self.expert(experts, number, x[tokens])
        return y

    def routed(self, weights: Array) -> Iterator[tuple[int, tuple[Array, ...]]]:
        """Each expert that has any tokens, with their places."""
        for number in range(weights.shape[-1]):
            if (tokens := np.nonzero(weights[..., number]))[0].size:
                yield number, tokens

    def expert(self, experts: Experts, number: int, rows: Array) -> Array:
        return experts.apply(self, experts.parts(number), rows[None])[0]


def places_in(x: Array) -> Iterator[tuple[slice, ...]]:
    """Pieces of [sequences, tokens, channels], for NumPy to work on inside the cache."""
    for some in cached_bands(x):
        yield from ((some, tokens) for tokens in cached_bands(x[some.start]))


def by_head(head_width: int, queries: Array, keys: Array, *more: Array) -> Iterator[list[Array]]:
    """Yield each sequence's arrays as [head of keys, query of that head, token, channel]."""
    shape = keys.shape[1], keys.shape[2] // head_width, -1, head_width
    for own in zip(queries, keys, *more, strict=True):
        yield [np.ascontiguousarray(x.reshape(shape).transpose(1, 2, 0, 3)) for x in own]


def by_token(heads: Array) -> Array:
    return heads.transpose(2, 0, 1, 3).reshape(heads.shape[2], -1)


def attention_weights(q: Array, k: Array, how: Attending) -> tuple[Array, Array]:
    """The numerators of the softmax, and its denominators."""
    scores = (q * how.scale) @ np.ascontiguousarray(k.swapaxes(2, 3))
    scores += _mask(q.shape[2], how.window)
    sinks = -np.inf if how.sinks is None else how.sinks.reshape(*q.shape[:2], 1, 1)
    scores -= (best := np.maximum(scores.max(axis=3, keepdims=True), sinks))
    return np.exp(scores, out=scores), scores.sum(axis=3, keepdims=True) + np.exp(sinks - best)


@lru_cache(2)
def _mask(tokens: int, window: int) -> Array:
    back = np.subtract.outer(range(tokens), range(tokens))
    return np.where((back >= 0) & (back < (window or tokens)), 0, -np.inf).astype(np.float32)
