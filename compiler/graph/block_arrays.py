"""A native block's operations on whole sequences, in float32: [sequences, tokens, channels]."""

import numpy as np

from .block_ops import Activation, Rotary
from .ops import Array


class BlockArrays:
    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        y = (x.reshape(-1, x.shape[-1]) @ weight.T).reshape(*x.shape[:-1], -1)
        return y if bias is None else np.add(y, bias, out=y)

    def channels(self, x: Array, start: int, stop: int) -> Array:
        return x[..., start:stop]

    def add(self, x: Array, y: Array) -> Array:
        return x + y

    def rescale(self, x: Array, gain: Array, offset: Array | None = None) -> Array:
        return x * gain if offset is None else x * gain + offset

    def standardise(self, x: Array, group: int, epsilon: float, centred: bool) -> Array:
        groups = x.reshape(-1, group)
        if centred:
            groups = groups - groups.mean(axis=1, keepdims=True)
        squares = np.einsum("gc,gc->g", groups, groups)[:, None] / group
        return (groups / np.sqrt(squares + epsilon)).reshape(x.shape)

    def activate(self, x: Array, activation: Activation, times: Array | None = None) -> Array:
        y = x * activation.gate(x)
        return y if times is None else np.multiply(y, times, out=y)

    def position(self, like: Array, table: Array) -> Array:
        return table[: like.shape[1]]

    def turn(self, x: Array, group: int, rotary: Rotary) -> Array:
        pairs, angles = len(rotary.frequencies), np.outer(range(x.shape[1]), rotary.frequencies)
        sine, cosine = (
            (rotary.amplitude * f(angles)[:, None]).astype(x.dtype) for f in (np.sin, np.cos)
        )
        heads = x.reshape(*x.shape[:2], -1, group)
        a, b, rest = np.split(heads, [pairs, 2 * pairs], axis=3)
        turned = a * cosine - b * sine, b * cosine + a * sine, rest
        return np.concatenate(turned, axis=3).reshape(x.shape)

    def attend(
        self, queries: Array, keys: Array, values: Array, heads: int, scale: float, window: int
    ) -> Array:
        sequences, tokens, width = queries.shape
        key_heads = keys.shape[2] * heads // width
        back = np.subtract.outer(range(tokens), range(tokens))
        mask = np.where((back >= 0) & (back < (window or tokens)), 0, -np.inf).astype(queries.dtype)
        results = []
        for sequence in range(sequences):
            q, k, v = (  # [head of keys, query of that head, token, channel]
                x[sequence].reshape(tokens, key_heads, -1, width // heads).transpose(1, 2, 0, 3)
                for x in (queries, keys, values)
            )
            scores = (q * scale) @ np.ascontiguousarray(k.swapaxes(2, 3)) + mask
            weights = np.exp(scores - scores.max(axis=3, keepdims=True))
            mixed = weights @ np.ascontiguousarray(v) / weights.sum(axis=3, keepdims=True)
            results.append(mixed.transpose(2, 0, 1, 3).reshape(tokens, width))
        return np.stack(results)
