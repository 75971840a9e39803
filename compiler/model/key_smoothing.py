"""Changes the keys after RoPE, so that the KV cache loses less when it rounds them.

A head's key is rounded to a step that follows its largest channel, so a large bias would drown the
rest. Two changes leave attention as it was. A vector taken from every key adds one number to all of
a query's scores, which softmax ignores. And a gain on a channel of the keys is undone by the
queries, which helps where a large query channel would magnify a key's rounding.
"""

import numpy as np

from ..graph.block_arrays import BlockArrays
from ..graph.block_lowering import KeySmoothing
from ..graph.block_ops import Rotary
from ..graph.ops import Array, Doubles, Singles
from ..quantise.hessian import FIRST_SHARE
from ..quantise.outliers import floored

LONGEST_HORIZON = 32_768
"""Past this many tokens, the keys of a longer context may lose one bit to the centring."""
KEY_STEP = 2.0**-12
"""As a share of the key's largest channel, the step is at least this."""
HARMLESS_ERROR = 0.02
"""Gains cost time, so they are left out unless some head's scores err by this much."""
MOST_GAIN_BITS, MOST_SCALE = 8, 32
"""The gains span at most so many bits, and fewer if attention's scale would pass its limit."""


def smooth_keys(
    queries: Singles, keys: Singles, heads: int, scale: float, rotary: Rotary | None, context: int
) -> KeySmoothing:
    """From those of some short passages, each [passages, tokens, channels], after RoPE."""
    width, rotary = queries.shape[2] // heads, rotary or Rotary(np.zeros(0))
    pairs, key_heads = len(rotary.frequencies), keys.shape[2] // width
    keys = BlockArrays().rope(keys, width, Rotary(-rotary.frequencies))
    keys = keys.reshape(*keys.shape[:2], key_heads, width)
    mean = keys[:, min(1, keys.shape[1] - 1) :].mean(axis=(0, 1), dtype=np.float64)

    # As positions pass, RoPE carries a pair's mean along an arc, which is here from 1 to `end`.
    # Its centre is the point nearest to 1 that is within 1 of the whole arc, so that no key grows.
    # That is 1 for a slow pair, and 0 for one that goes half-way round.
    end = np.exp(1j * np.minimum(rotary.frequencies * min(context, LONGEST_HORIZON), np.pi))
    point = end + (1 - end) / np.maximum(np.abs(1 - end), 1)
    paired = mean[:, :pairs] + 1j * mean[:, pairs : 2 * pairs]
    centre = np.hstack([(paired * point).real, (paired * point).imag, mean[:, 2 * pairs :]])

    squares = np.square(keys - mean.astype(np.float32))
    key_squares = squares.mean(axis=(0, 1)) + FIRST_SHARE * squares[:, 0].mean(axis=0)
    key_squares[:, :pairs] += np.abs(paired * (end - point)) ** 2
    query_squares = np.square(queries).mean(axis=(0, 1)).reshape(key_heads, -1, width).max(axis=1)
    key_sizes, query_sizes = _sizes(key_squares, pairs), _sizes(query_squares, pairs)
    errors = scale * KEY_STEP * key_sizes.max(axis=1) * np.linalg.norm(query_sizes, axis=1)
    if not errors.max() > HARMLESS_ERROR:
        return KeySmoothing(centre.ravel())
    span = int(np.clip(np.log2(MOST_SCALE / scale), 0, MOST_GAIN_BITS))
    bits = np.log2(query_sizes / key_sizes) / 2
    middles = (bits.max(axis=1, keepdims=True) + bits.min(axis=1, keepdims=True)) / 2
    gains = 2.0 ** np.clip(np.rint(bits - middles - span / 2), -span, 0)
    query_gains = np.repeat(2.0**-span / gains, heads // key_heads, axis=0)
    return KeySmoothing(centre.ravel(), gains.ravel(), query_gains.ravel())


def as_arrays(smoothing: KeySmoothing) -> dict[str, Array]:
    centre, gains, _ = smoothing
    return {"centre": centre, "gains": np.ones_like(centre) if gains is None else gains}


def _sizes(squares: Array, pairs: int) -> Doubles:
    """From [heads, channels]. RoPE can bring all of a pair's length into either of its channels."""
    both = squares[:, :pairs] + squares[:, pairs : 2 * pairs]
    sizes = np.sqrt(np.hstack([both, both, squares[:, 2 * pairs :]]), dtype=np.float64)
    return np.array([floored(head) for head in sizes])
