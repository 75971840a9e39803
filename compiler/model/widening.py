"""Gives more bits to the fewest weights and activations that bring a model's KL within a limit.

Each is ranked by an estimate of its error, which is cheap. How many are needed is then measured.
A try amends the stages of a uniform plan, and so costs far less than quantising the model again.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from ...runtime import HdccError
from ...runtime.format.artifact import decode, encode
from ...runtime.format.ir import NO_ESCAPE, PROJECTIONS, Opcode, Operation
from ...runtime.format.trellis import integers_of
from ..disk_cache import DiskCache, Scratch
from ..graph.block_arrays import BlockArrays
from ..graph.block_ops import Experts
from ..graph.ops import Array, Singles
from ..mesh.projection import Widths
from ..quantise.affine import Calibration, quantise_affine
from ..quantise.codebook import EVEN_LEVELS
from ..quantise.hadamard import Rotation
from .architecture import EXPERT_MAPS, ROUTER
from .kv_cache import suits_byte_cache, with_wide_cache
from .lowering import projections
from .packing import Packer
from .plan import EMBEDDING, HEAD, Map
from .probes import Distance, Reference
from .quantiser import QuantisedModel, weights_of

RANKING_PASSAGES = 2
WIDER_WEIGHTS = (12, 16)


class Side(NamedTuple):
    """One of the two things that an affine map quantises."""

    map: Map
    kind: Literal["weights", "activations"]


def fewest(ranked: Sequence[Side], passes: Callable[[Sequence[Side]], bool]) -> Sequence[Side]:
    """The shortest prefix of `ranked` that passes, given that the whole does and none does not."""
    failed, count = 0, 1
    while not passes(ranked[:count]):
        failed, count = count, min(2 * count, len(ranked))
    return ranked[: bisect_left(range(count), True, failed + 1, key=lambda n: passes(ranked[:n]))]


@dataclass
class Widening:
    packer: Packer
    model: QuantisedModel
    reference: Reference
    usual: Widths
    free: Sequence[str]
    """The kinds whose bits the user has not forced."""
    cache_bits: int = 8

    def within(self, limit: float) -> tuple[dict[Map, Widths], Distance]:
        tried: dict[tuple[Any, ...], Distance] = {}

        def distance(sides: Sequence[Side], bits: int = 0) -> Distance:
            if (key := tuple((widths := self._widths(sides, bits)).items())) not in tried:
                tried[key] = self.reference.distance(self.packer.run(self.widened(widths)))
            return tried[key]

        def passes(bits: int, sides: Sequence[Side]) -> bool:
            return distance(sides, bits).kl <= limit

        if not suits_byte_cache(self.reference, self.model, min(distance(()).kl, limit)):
            self.model, self.cache_bits = with_wide_cache(self.model, self.packer.scratch), 16
            tried.clear()
        if (plain := distance(())).kl <= limit:
            return {}, plain
        ranked = [side for side in self._ranked(plain.kl) if side.kind in self.free]
        for bits in WIDER_WEIGHTS:
            if passes(bits, ranked):
                needed = fewest(ranked, partial(passes, bits))
                return self._widths(needed, bits), distance(needed, bits)
        way, advice = "even at 16 bits", "raise --max-kl"
        if len(self.free) < 2:
            way, advice = "with the forced widths", "give more bits, or raise --max-kl"
        raise HdccError(
            f"the least KL from the floating model {way} is {min(tried.values()).kl:.3g}, on "
            f"{self.reference.ids.size} tokens that the model wrote; the limit is {limit:g}: "
            + advice
        )

    def _widths(self, sides: Sequence[Side], bits: int) -> dict[Map, Widths]:
        widths: dict[Map, Widths] = {}
        for which, kind in sides:
            wider = {kind: bits if kind == "weights" else 16}
            widths[which] = replace(widths.get(which, self.usual), **wider)
        return widths

    def widened(self, widths: Mapping[Map, Widths]) -> QuantisedModel:
        """The model with more bits for some maps. Their rotations and all else stay as they are."""
        changed = DiskCache(Scratch(self.packer.scratch))
        model = replace(self.model, caches=(changed, *self.model.caches))
        for which, wanted in widths.items():
            weights = weights_of(self.packer.native, which)
            pieces = zip(model.stages_with(which), weights, strict=True)
            for piece, (stage, weight) in enumerate(pieces):
                artifact = decode(model.program(stage))
                operations, at = artifact.operations, self._place_of(which, artifact.operations)
                activations, bias = operations[at].arguments
                if wanted.weights != self.usual.weights:
                    bits, rotation = (
                        np.full(len(weight), wanted.weights),
                        model.rotation(which, piece),
                    )
                    matrix = quantise_affine(
                        weight, bits, EVEN_LEVELS, Calibration(rotation)
                    ).matrix
                    [(_, project)] = projections(matrix)
                    if operations[bias].code is Opcode.FIRST:  # It made up for the old rounding.
                        bias = operations[bias].arguments[0]
                    operations[at] = replace(project, arguments=(activations, bias))
                if wanted.activations != self.usual.activations:
                    parameters = {"bits": wanted.activations, "escape": NO_ESCAPE}
                    operations[activations] = replace(
                        operations[activations], parameters=parameters
                    )
                changed.write(stage, encode(artifact))
        return model

    def _ranked(self, kl: float) -> list[Side]:
        """Worst first. The head's share of `kl` is known. The rest is shared out by each side's
        error in its block's output, against how much that output varies."""
        native, errors = self.packer.native, dict[Side, float]()
        table = HEAD if native.tied else EMBEDDING
        pieces = enumerate(weights_of(native, table))
        rounded = (self._rounding(table, *piece) for piece in pieces)
        lost = [np.mean(error**2) / (np.mean(w**2) or 1) for _, w, error in rounded]
        errors[Side(table, "weights")] = float(np.mean(lost))
        x = native.enter(self.reference.ids[:RANKING_PASSAGES])
        for step, parts in native.walk("Finding what needs more bits"):
            y = native.apply(step, x, BlockArrays(), parts)
            sizes = np.sum((y - np.median(y, axis=(0, 1))) ** 2, axis=2) + 1e-30
            maps = (
                [Map(n, step) for n in native.maps(step) if n != ROUTER]
                if isinstance(step, int)
                else []
            )
            for side in _sides(*maps):
                ops = _WithOneError(side.map.name, partial(self._error, side))
                change = native.apply(step, x, ops, parts) - y
                errors[side] = float(np.mean(np.sum(change**2, axis=2) / sizes))
            x = y

        x = native.leave(x)[0]
        of_head = {}
        for side in _sides(HEAD):
            changes = [
                self._error(side, x, *piece) for piece in enumerate(weights_of(native, HEAD))
            ]
            of_head[side] = self.reference.kl_of(0, np.hstack(changes))
        unit = max(kl - sum(of_head.values()), kl / 100) / (sum(errors.values()) or 1)
        shares = {s: unit * errors.get(s, 0) + of_head.get(s, 0) for s in errors | of_head}
        return sorted(shares, key=shares.__getitem__, reverse=True)

    def _rounding(
        self, which: Map, piece: int, weight: Singles
    ) -> tuple[Rotation, Singles, Singles]:
        """For a slice or an expert: its rotation, its rotated weights, and what rounding added."""
        rotation, stage = self.model.rotation(which, piece), self.model.stages_with(which)[piece]
        operations = decode(self.model.program(stage)).operations
        op, rotated = operations[self._place_of(which, operations)], rotation.weights(weight)
        steps = np.ldexp(op.tables["multipliers"].astype(np.float32), op.tables["exponents"])
        return rotation, rotated, integers_of(op, rotation.width) * steps[:, None] - rotated

    def _error(self, side: Side, x: Singles, piece: int, weight: Singles) -> Singles:
        """What quantising that side adds to the outputs."""
        rotation, weights, error = self._rounding(side.map, piece, weight)
        rotated = rotation.activations(x)
        if side.kind == "weights":
            return rotated @ error.T
        steps = np.abs(rotated).max(axis=1, keepdims=True) / 127 + np.float32(1e-30)
        return np.asarray((np.rint(rotated / steps) * steps - rotated) @ weights.T)

    def _place_of(self, which: Map, operations: Sequence[Operation]) -> int:
        """The index of a map's projection in its stage. Under a uniform plan it has just one."""
        places = [at for at, op in enumerate(operations) if op.code in PROJECTIONS]
        if which.block is None:
            return places[0]
        names = EXPERT_MAPS if which.of_experts else self.packer.native.maps(which.block)
        return places[names.index(which.name)]


def _sides(*maps: Map) -> list[Side]:
    return [Side(which, kind) for which in maps for kind in ("weights", "activations")]


class _WithOneError(BlockArrays):
    def __init__(self, name: str, error: Callable[[Singles, int, Singles], Singles]) -> None:
        self._name, self._error, self._expert = name, error, 0

    def expert(self, experts: Experts, number: int, rows: Array) -> Array:
        self._expert = number
        return super().expert(experts, number, rows)

    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        y = super().affine(name, x, weight, bias)
        if name == self._name and x.shape[1] > 1:  # The first token has 16 bits, and its own bias.
            error = self._error(
                x[:, 1:].reshape(-1, x.shape[2]), self._expert * (name in EXPERT_MAPS), weight
            )
            y[:, 1:] += error.reshape(y[:, 1:].shape)
        return y
