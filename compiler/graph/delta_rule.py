"""The gated delta rule in floating point, as products of matrices.

For each head and token, the state `S` becomes `kept * S`, then gains `k (written * (v - S'k))'`,
and the result is `S'q`. What the tokens of a chunk write solves one triangular system.
Mamba-2's state is the same without the correction `S'k`, and with `q` and `k` as they are given.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .ops import UNIT_EPSILON, Array

CHUNK = 32
FADED = 1e-10
"""Less than this is dropped, since subnormal numbers are slow."""

Like = Callable[[Array], Array]
"""Converts a NumPy array to the kind of array in use."""


def gated_delta_rule(
    xp: Any, like: Like, given: list[Array], key_heads: int, state: Array, corrects: bool = True
) -> tuple[Array, Array]:
    """The results, and the state after them. `xp` is `numpy`, `torch` or `mlx.core`.

    `given` has the queries, keys and values, and each head's shares to keep and to write, as
    [..., tokens, channels]. A state is [..., channels of a key, channels of the values].
    """
    shared = given[3].shape[-1] // key_heads
    q, k = (_by_head(x, key_heads, 1) for x in given[:2])
    if corrects:
        q, k = _unit(q)[0], _unit(k)[0]
    *rest, state = (_by_head(x, key_heads, shared) for x in (*given[2:], state))
    results = []
    for start in range(0, q.shape[-2], CHUNK):
        own_q, own_k, v, kept, written = (x[..., start : start + CHUNK, :] for x in (q, k, *rest))
        fading, since = _fading(xp, like, kept), _unfaded(xp.cumprod(kept, -2))
        keys, changes = own_k.swapaxes(-1, -2), written * v
        if corrects:
            lacking = written * (v - since * (own_k @ state))
            changes = _inverse(like, written * (own_k @ keys) * fading) @ lacking
        results.append(since * (own_q @ state) + ((own_q @ keys) * fading) @ changes)
        state = since[..., -1:, :] * state + keys @ (fading[..., -1, :, None] * changes)
    return _by_token(xp.concatenate(results, axis=-2)), _by_token(state)


def delta_rule_gradients(
    given: list[Array], key_heads: int, gradient: Array, corrects: bool = True
) -> list[Array]:
    """The gradient of each of `given`, for one sequence from its start, in NumPy.

    That of the shares kept is taken with respect to their logarithms.
    """
    shared = given[3].shape[-1] // key_heads
    q, k = (_by_head(x, key_heads, 1) for x in given[:2])
    v, kept, written, g = (_by_head(x, key_heads, shared) for x in (*given[2:], gradient))
    fading = _fading(np, lambda x: x.astype(v.dtype), kept)
    solved, earlier = np.eye(len(gradient), dtype=v.dtype), np.tril(fading, -1) * corrects
    if corrects:
        (q, q_lengths), (k, k_lengths) = _unit(q), _unit(k)
        solved = np.linalg.inv(solved + written * (k @ k.mT) * earlier)
    reads, answers = k @ k.mT * earlier, q @ k.mT * fading
    changes, pulls = solved @ (written * v), solved.mT @ (answers.mT @ g)

    of_answers, of_reads = g @ changes.mT, -(written * pulls) @ changes.mT
    spans = of_answers * answers + of_reads * reads
    of_logs = np.flip(np.flip(spans.sum(-1) - spans.sum(-2), -1).cumsum(-1), -1)[..., None]
    of_written = np.sum(pulls * (v - reads @ changes), -1, keepdims=True)
    asked, read = (x.sum(-3, keepdims=True) for x in (of_answers * fading, of_reads * earlier))
    of_q, of_k = asked @ k, asked.mT @ q + (read + read.mT) @ k
    if corrects:
        units = (of_q, q, q_lengths), (of_k, k, k_lengths)
        of_q, of_k = ((d - x * np.sum(d * x, -1, keepdims=True)) / size for d, x, size in units)
    return [_by_token(x) for x in (of_q, of_k, written * pulls, of_logs, of_written)]


def _by_head(x: Array, key_heads: int, shared: int) -> Array:
    """Reshape to [..., head of keys, head that shares it, token, channel]."""
    return x.reshape(*x.shape[:-1], key_heads, shared, -1).swapaxes(-4, -3).swapaxes(-3, -2)


def _by_token(x: Array) -> Array:
    return x.swapaxes(-3, -2).swapaxes(-4, -3).reshape(*x.shape[:-4], x.shape[-2], -1)


def _unit(x: Array) -> tuple[Array, Array]:
    lengths = ((x * x).sum(-1)[..., None] + UNIT_EPSILON) ** 0.5
    return x / lengths, lengths


def _unfaded(shares: Array) -> Array:
    return shares * (shares > FADED)


def _fading(xp: Any, like: Like, kept: Array) -> Array:
    """At [i, j], the share of what token j wrote that is left at token i."""
    so_far, before = (like(np.tri(kept.shape[-2], k=k)) for k in (0, -1))
    return _unfaded(xp.cumprod(kept * before + (1 - before), -2)) * so_far


def _inverse(like: Like, lower: Array) -> Array:
    """Invert the identity plus what `lower` has below its diagonal, in blocks that double."""
    places = np.arange(lower.shape[-1])
    inverse = like(np.eye(len(places)))
    for level in range((len(places) - 1).bit_length()):
        joining = like(np.tril((places[:, None] ^ places) >> level == 1) * 1.0)
        inverse = inverse - inverse @ (lower * joining) @ inverse
    return inverse
