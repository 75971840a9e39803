"""The mesh operations on NumPy, torch or MLX arrays of shape [..., tokens, channels]."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .delta_rule import gated_delta_rule
from .ops import CLIP, EPSILON, NORMALISED_CLIP, Array

DECAY_BLOCK = 64


@dataclass(frozen=True)
class Past:
    """What the tokens so far left behind: one memory for each causal operation, in order."""

    position: int = 0
    memories: tuple[Array, ...] = ()


class ArrayOps:
    """Runs one chunk of tokens, differentiably. `xp` is `numpy`, `torch` or `mlx.core`."""

    def __init__(self, xp: Any = np, past: Past | None = None) -> None:
        self.xp = xp
        self.past = past or Past()
        self._memories: list[Array] = []

    def after(self, tokens: int) -> Past:
        """The past of the next chunk, once a mesh has run on this one."""
        return Past(self.past.position + tokens, tuple(self._memories))

    def affine(
        self, name: str, x: Array, weight: Array, bias: Array, first_bias: Array | None = None
    ) -> Array:
        product = x @ weight.T
        if first_bias is None:
            return product + bias
        return self._select_first(product[..., :1, :] + first_bias, product + bias)

    def constant(self, like: Array, vector: Array) -> Array:
        return self.xp.zeros_like(like[..., :1]) + vector

    def channels(self, x: Array, start: int, stop: int) -> Array:
        return x[..., start:stop]

    def concatenate(self, parts: Sequence[Array]) -> Array:
        return self.xp.concatenate(list(parts), axis=-1)

    def add(self, x: Array, y: Array) -> Array:
        return x + y

    def clip(self, x: Array) -> Array:
        return self.xp.clip(x, -CLIP, CLIP)

    def relu(self, x: Array) -> Array:
        return self.xp.clip(x, 0.0, None)

    def bind(self, x: Array, y: Array) -> Array:
        return x * y

    def lag(self, x: Array, tokens: int) -> Array:
        history = self._in_time([self._recall(x, tokens), x])
        self._remember(history, tokens)
        return history[..., :-tokens, :]

    def prefix_mean(self, x: Array) -> Array:
        sums = self.xp.cumsum(x, -2) + self._recall(x, 1)
        self._remember(sums, 1)
        counts = self.past.position + 1 + np.arange(x.shape[-2])
        return sums / self._like(x, counts[:, None])

    def decay(self, x: Array, shift: int) -> Array:
        keep = 1 - 2.0**-shift
        steps = np.arange(min(DECAY_BLOCK, x.shape[-2]))
        mixing = self._like(x, np.tril((1 - keep) * keep ** np.abs(steps[:, None] - steps)))
        fading = self._like(x, keep ** (steps[:, None] + 1))
        blocks = [self._recall(x, 1)]
        for start in range(0, x.shape[-2], DECAY_BLOCK):
            block = x[..., start : start + DECAY_BLOCK, :]
            n = block.shape[-2]
            blocks.append(mixing[:n, :n] @ block + fading[:n] * blocks[-1][..., -1:, :])
        self._remember(blocks[-1], 1)
        return self._in_time(blocks[1:])

    def delta_rule(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        forgets: Array,
        writes: Array,
        key_heads: int,
        corrects: bool = True,
    ) -> Array:
        lost = self.xp.clip(forgets, 0.0, 1.0)
        written = self.xp.clip(writes, 0.0, 1.0 if corrects else None)
        given, rows = [queries, keys, values, 1 - lost, written], keys.shape[-1] // key_heads
        like, state = partial(self._like, values), self._recall(values, rows)
        results, state = gated_delta_rule(self.xp, like, given, key_heads, state, corrects)
        self._remember(state, rows)
        return results

    def normalise(self, x: Array, reference: Array) -> Array:
        rms = self.xp.sqrt((reference * reference).mean(-1)[..., None] + EPSILON)
        return self.xp.clip(x / rms, -NORMALISED_CLIP, NORMALISED_CLIP)

    def zero_first(self, x: Array) -> Array:
        return self._select_first(self.xp.zeros_like(x[..., :1, :]), x)

    def _select_first(self, first: Array, rest: Array) -> Array:
        return rest if self.past.position else self._in_time([first, rest[..., 1:, :]])

    def _in_time(self, parts: list[Array]) -> Array:
        return self.xp.concatenate(parts, axis=-2)

    def _recall(self, x: Array, tokens: int) -> Array:
        if self.past.position:
            return self.past.memories[len(self._memories)]
        return self._in_time([self.xp.zeros_like(x[..., :1, :])] * tokens)

    def _remember(self, x: Array, tokens: int) -> None:
        self._memories.append(x[..., -tokens:, :] + 0)  # a copy, so that the chunk can be freed

    def _like(self, x: Array, values: Array) -> Array:
        if hasattr(x, "new_tensor"):
            return x.new_tensor(values)
        return self.xp.array(values, dtype=x.dtype)
