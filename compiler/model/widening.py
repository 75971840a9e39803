"""Finds the fewest weights and operands that must have more bits for the KL to be within a limit.

Each is ranked by an estimate of its error, which is cheap. How many are needed is then measured.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ...runtime.format.ir import from_planes
from ..graph.block_arrays import BlockArrays
from ..graph.ops import Array
from ..precision.rotation import Singles
from .building import EMBEDDING, HEAD, Built, Map, weights_of
from .native import NativeModel
from .probes import Reference

PASSAGES = 2


class Side(NamedTuple):
    """One of the two things that an affine map rounds."""

    map: Map
    side: Literal["weights", "operand"]


def fewest(ranked: Sequence[Side], passes: Callable[[Sequence[Side]], bool]) -> Sequence[Side]:
    """The shortest start of `ranked` that passes. The whole does, and nothing does not."""
    failed, count = 0, 1
    while not passes(ranked[:count]):
        failed, count = count, min(2 * count, len(ranked))
    return ranked[: bisect_left(range(count), True, failed + 1, key=lambda n: passes(ranked[:n]))]


def rank(native: NativeModel, built: Built, reference: Reference, kl: float) -> list[Side]:
    """Worst first. The head's share of `kl` is known; the rest is shared out by each side's error
    in its block's output, against how much that output varies."""
    ids = reference.ids[:PASSAGES]
    x, errors = native.enter(ids), dict[Side, float]()
    table = Side(HEAD if native.tied else EMBEDDING, "weights")
    lost = [
        np.mean(error**2) / (np.mean(w**2) or 1) for w, error in _slices(native, built, table.map)
    ]
    errors[table] = float(np.mean(lost))
    for step, parts in native.walk("Finding what needs more bits"):
        y = native.apply(step, x, BlockArrays(), parts)
        sizes = np.sum((y - np.median(y, axis=(0, 1))) ** 2, axis=2) + 1e-30
        for which in (which for which in built.rotations if which.block == step):
            for side in Side(which, "weights"), Side(which, "operand"):
                change = native.apply(step, x, _WithOneError(native, built, side), parts) - y
                errors[side] = float(np.mean(np.sum(change**2, axis=2) / sizes))
        x = y

    x, of_head = native.leave(x)[0], dict[Side, float]()
    for side in Side(HEAD, "weights"), Side(HEAD, "operand"):
        of_head[side] = reference.error_with(0, _error(native, built, side, x))
    unit = max(kl - sum(of_head.values()), kl / 100) / (sum(errors.values()) or 1)
    shares = {side: unit * errors.get(side, 0) + of_head.get(side, 0) for side in errors | of_head}
    return sorted(shares, key=shares.__getitem__, reverse=True)


class _WithOneError(BlockArrays):
    def __init__(self, native: NativeModel, built: Built, side: Side) -> None:
        self._native, self._built, self._side = native, built, side

    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        y = super().affine(name, x, weight, bias)
        if name == self._side.map.name:  # The first token has 16 bits, and a bias of its own.
            later = x[:, 1:].reshape(-1, x.shape[2])
            y[:, 1:] += _error(self._native, self._built, self._side, later).reshape(y[:, 1:].shape)
        return y


def _slices(native: NativeModel, built: Built, which: Map) -> Iterator[tuple[Singles, Singles]]:
    """The rotated weights of each, and what rounding added to them."""
    rotation = built.rotations[which]
    for weight, op in zip(weights_of(native, which), built.operations(which), strict=True):
        steps = np.ldexp(op.tables["multipliers"].astype(np.float32), op.tables["exponents"])
        rotated = rotation.weights(weight)
        yield rotated, from_planes(op.tables["planes"], rotation.width) * steps[:, None] - rotated


def _error(native: NativeModel, built: Built, side: Side, x: Singles) -> Singles:
    """What rounding that side adds to the map's outputs."""
    operand = built.rotations[side.map].operand(x)
    steps = np.abs(operand).max(axis=1, keepdims=True) / 127 + np.float32(1e-30)
    noise = np.rint(operand / steps) * steps - operand
    return np.hstack(
        [
            operand @ error.T if side.side == "weights" else noise @ weights.T
            for weights, error in _slices(native, built, side.map)
        ]
    )
