"""Traces each kind of stage, with whatever rounding it is given."""

from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from ...runtime.format.artifact import Artifact, encode
from ...runtime.format.model_file import Role, Stage
from ..graph.block_lowering import BlockTracer, Rounder, Traced
from ..graph.ops import Array
from ..precision.rotation import Rotation
from . import decoder
from .native import NativeModel

INPUT_BITS = 46


class Lowered(NamedTuple):
    stage: Stage
    projections: dict[str, int]
    """Each affine map's last `project`, by name."""


@dataclass(frozen=True)
class Lowering:
    native: NativeModel
    operand_bits: int | None = None

    def table(self, weight: Array, rounder: Rounder) -> Lowered:
        tracer = self._tracer(rounder)
        return _lowered(Role.TABLE, tracer, tracer.affine("embedding", tracer.input, weight, None))

    def entry(self, rotation: Rotation) -> Stage:
        """`rotation` is that of the embedding."""
        tracer, native = BlockTracer(rotation.width, _no_maps, self.operand_bits), self.native
        embedding = tracer.unrotate(tracer.input, rotation)
        result = decoder.entry(tracer, native.architecture, native.outer, embedding)
        return _lowered(Role.ENTRY, tracer, result).stage

    def block(self, index: int, parts: decoder.Parts, rounder: Rounder) -> Lowered:
        tracer = self._tracer(rounder)
        update = decoder.block(tracer, self.native.architecture, index, parts, tracer.input)
        return _lowered(Role.BLOCK, tracer, update)

    def head(self, weight: Array, rounder: Rounder) -> Lowered:
        tracer, native = self._tracer(rounder), self.native
        x = decoder.normed(tracer, native.architecture, native.outer["norm"], tracer.input)
        return _lowered(Role.HEAD, tracer, tracer.affine("head", x, weight, None))

    def _tracer(self, rounder: Rounder) -> BlockTracer:
        return BlockTracer(self.native.architecture.width, rounder, self.operand_bits)


def _no_maps(name: str, weight: Array) -> NoReturn:
    raise AssertionError(f"the entry has no affine map, and so no {name}")


def _lowered(role: Role, tracer: BlockTracer, result: Traced) -> Lowered:
    operations = tracer.listing.operations[: tracer.settled(result) + 1]
    return Lowered(Stage(role, encode(Artifact(operations, 0, INPUT_BITS))), tracer.projections)
