"""Decides whether a model keeps its KV cache in bytes, as it is first lowered, or in 16 bits."""

from dataclasses import replace

import numpy as np

from ...runtime.files import PathLike
from ...runtime.format.artifact import decode, encode
from ...runtime.format.ir import Opcode
from ...runtime.format.model_file import Role
from ..disk_cache import Arrays, DiskCache, Scratch
from ..graph.block_arrays import BlockArrays
from ..graph.block_lowering import head_levels
from ..graph.block_ops import Attending
from ..graph.ops import Array
from ..quantise.hadamard import hadamard_matrix
from .architecture import Attention
from .key_smoothing import LONGEST_HORIZON
from .probes import Reference
from .quantiser import QuantisedModel

MOST_ADDED = 0.2
"""Bytes may add this share to the KL that the model would have with a wide cache."""
JUDGED_PASSAGES = 3


def suits_byte_cache(reference: Reference, model: QuantisedModel, kl: float) -> bool:
    """`kl` is the whole model's, with bytes. The cache's part is found in the floating model."""
    native = reference.native
    a, x = native.architecture, native.enter(reference.ids[:JUDGED_PASSAGES])
    for step, parts in native.walk("Trying an 8-bit KV cache"):
        ops, own = BlockArrays(), a.attention[step] if isinstance(step, int) else None
        if isinstance(step, int) and isinstance(own, Attention):
            far = min(a.context, LONGEST_HORIZON) - x.shape[1]
            angles = far * own.rotary.frequencies if own.rotary else np.zeros(0)
            if smoothing := model.key_smoothing(step):
                ops = _WithByteCache(smoothing, angles)
        x = native.apply(step, x, ops, parts)
    added = reference.kl_from(native.leave(x))
    return added <= MOST_ADDED * (kl - added)


def with_wide_cache(model: QuantisedModel, scratch: PathLike | None) -> QuantisedModel:
    changed = DiskCache(Scratch(scratch))
    for stage in (name for name, role in model.roles.items() if role is Role.BLOCK):
        artifact = decode(model.program(stage))
        for at, op in enumerate(artifact.operations):
            if op.code is Opcode.ATTEND:
                artifact.operations[at] = replace(op, parameters=op.parameters | {"bytes": 0})
                changed.write(stage, encode(artifact))
    return replace(model, caches=(changed, *model.caches))


class _WithByteCache(BlockArrays):
    """Rounds the keys and values as `attend` does. RoPE's `angles` first carry the passage to the
    end of the context, where its keys are farthest from their centre. That changes no score."""

    def __init__(self, smoothing: Arrays, angles: Array) -> None:
        self._smoothing, self._turns = smoothing, np.exp(1j * angles)

    def attend(self, queries: Array, keys: Array, values: Array, how: Attending) -> Array:
        width, pairs = queries.shape[2] // how.heads, len(self._turns)
        centre, gains = (self._smoothing[name].reshape(-1, width) for name in ("centre", "gains"))
        q, k, v = (x.reshape(*x.shape[:2], -1, width).copy() for x in (queries, keys, values))
        for x in q, k:
            turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * self._turns
            x[..., :pairs], x[..., pairs : 2 * pairs] = turned.real, turned.imag
        levels = head_levels(width)
        rotation = hadamard_matrix(levels) / 2 ** (levels / 2) if levels else np.eye(width)
        k = ((k - centre) * gains) @ rotation
        k = _rounded(k, _least_steps(k)) @ rotation.T / gains
        v = _rounded(v, 2 ** np.ceil(np.log2(_least_steps(v))))
        q, k, v = (x.reshape(*x.shape[:2], -1).astype(np.float32) for x in (q, k, v))
        return super().attend(q, k, v, how)


def _least_steps(heads: Array) -> Array:
    return np.asarray(np.abs(heads).max(axis=-1, keepdims=True) / 127 + 1e-30)


def _rounded(heads: Array, steps: Array) -> Array:
    return np.asarray(np.rint(heads / steps) * steps)
