"""Chooses a vector to take from every key, after RoPE and before the KV cache rounds it.

That adds one number to all of a query's scores, which softmax ignores. But a head's keys are
rounded to a step that follows their largest channel, so a large bias would drown the rest.
"""

import numpy as np
from numpy.typing import NDArray

from ..graph.block_arrays import BlockArrays
from ..graph.block_ops import Rotary
from ..graph.ops import Doubles, Singles

LONGEST_HORIZON = 32_768
"""Past this many tokens, the keys of a longer context may lose one bit to the centring."""


def key_centre(keys: Singles, head_width: int, rotary: Rotary | None, context: int) -> Doubles:
    """From the keys of some short passages, [passages, tokens, channels], after RoPE."""
    if rotary is not None:
        keys = BlockArrays().rope(keys, head_width, Rotary(-rotary.frequencies))
    later = keys[:, 1:] if keys.shape[1] > 1 else keys  # The first token is unlike the others.
    centre = later.mean(axis=(0, 1), dtype=np.float64).reshape(-1, head_width)
    if rotary is not None:
        pairs, angles = len(rotary.frequencies), rotary.frequencies * min(context, LONGEST_HORIZON)
        paired = (centre[:, :pairs] + 1j * centre[:, pairs : 2 * pairs]) * _centre_of_arc(angles)
        centre[:, : 2 * pairs] = np.hstack([paired.real, paired.imag])
    return np.asarray(centre.ravel())


def _centre_of_arc(angles: Doubles) -> NDArray[np.complex128]:
    """As positions pass, RoPE turns a pair's mean along an arc, here from 1 to `exp(i * angle)`.

    This is the point nearest to the start that is within 1 of the whole arc, so that centring
    makes no position's key larger. It is 1 for a slow pair, and 0 for one that turns half-way.
    """
    end = np.exp(1j * np.minimum(angles, np.pi))
    return np.asarray(end + (1 - end) / np.maximum(np.abs(1 - end), 1))
