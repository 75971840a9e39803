"""Traces each kind of stage into a program, given its quantised maps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...runtime.format.artifact import Artifact, encode
from ...runtime.format.ir import Operation
from ..graph.block_lowering import BlockTracer, KeySmoothing, LoweredMap, Traced
from ..graph.listing import projection, trellis_projection
from ..graph.ops import Array
from ..quantise.affine import QuantisedAffine
from ..quantise.codebook import QuantisedMatrix
from ..quantise.hadamard import Rotation
from . import decoder
from .decoder import Part, Parts
from .native import NativeModel

INPUT_BITS = 46


@dataclass(frozen=True)
class Lowering:
    native: NativeModel
    activation_bits: int | None = None

    def table(self, weight: Array, quantised: QuantisedAffine) -> bytes:
        tracer = self._tracer({"embedding": Part(weight)}, {"embedding": quantised})
        return program_of(tracer, tracer.affine("embedding", tracer.input, weight, None))

    def entry(self, rotation: Rotation) -> bytes:
        """`rotation` is that of the embedding, which this stage undoes."""
        tracer, native = BlockTracer(rotation.width, {}, self.activation_bits), self.native
        embedding = tracer.unrotate(tracer.input, rotation.gains, rotation.levels)
        return program_of(
            tracer, decoder.entry(tracer, native.architecture, native.outer, embedding)
        )

    def block(
        self,
        index: int,
        parts: Parts,
        maps: Mapping[str, QuantisedAffine],
        smoothing: KeySmoothing | None,
    ) -> bytes:
        tracer = self._tracer(parts, maps, smoothing)
        update = decoder.block(tracer, self.native.architecture, index, parts, tracer.input)
        return program_of(tracer, update)

    def head(self, weight: Array, quantised: QuantisedAffine) -> bytes:
        tracer, native = self._tracer({"head": Part(weight)}, {"head": quantised}), self.native
        x = decoder.normed(tracer, native.architecture, native.outer["norm"], tracer.input)
        return program_of(tracer, tracer.affine("head", x, weight, None))

    def _tracer(
        self,
        parts: Parts,
        maps: Mapping[str, QuantisedAffine],
        smoothing: KeySmoothing | None = None,
    ) -> BlockTracer:
        lowered = {name: lowered_map(parts[name], quantised) for name, quantised in maps.items()}
        return BlockTracer(self.native.architecture.width, lowered, self.activation_bits, smoothing)


def projections(matrix: QuantisedMatrix) -> Iterator[tuple[Array, Operation]]:
    """For each number of bits, the rows that have it and their projection."""
    for bits in np.unique(matrix.bits).tolist():
        rows = np.flatnonzero(matrix.bits == bits)
        steps = matrix.multipliers[rows], matrix.exponents[rows]
        if code := matrix.codebook.codes.get(bits):
            yield (
                rows,
                trellis_projection(matrix.branches[rows], int(2 * bits), code.levels, *steps),
            )
        else:
            yield rows, projection(matrix.integers[rows], int(bits), *steps)


def lowered_map(part: Part, quantised: QuantisedAffine) -> LoweredMap:
    rotation, bias = quantised.rotation, quantised.bias(*part).astype(np.float64)
    first = quantised.first_correction
    return LoweredMap(
        rotation.centre,
        rotation.gains,
        rotation.levels,
        rotation.escape,
        list(projections(quantised.matrix)),
        bias,
        None if first is None else bias + first,
    )


def program_of(tracer: BlockTracer, result: Traced, record: dict[str, Any] | None = None) -> bytes:
    operations = tracer.listing.operations[: tracer.settled(result) + 1]
    return encode(Artifact(operations, 0, INPUT_BITS, record=record or {}))
