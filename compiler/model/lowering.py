"""Traces each kind of stage into a program, given its quantised maps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...runtime.format.artifact import Artifact, encode
from ...runtime.format.ir import Operation
from ...runtime.format.model_file import EXPERT_EXPONENT
from ..graph.block_lowering import BlockTracer, KeySmoothing, LoweredMap, Traced
from ..graph.listing import projection, trellis_projection
from ..graph.ops import Array
from ..quantise.affine import QuantisedAffine
from ..quantise.codebook import QuantisedMatrix
from ..quantise.hadamard import Rotation
from . import decoder
from .architecture import ROUTER, Part, Parts
from .native import NativeModel
from .plan import ROUTER_BITS

INPUT_BITS = 46


@dataclass(frozen=True)
class Lowering:
    native: NativeModel
    activation_bits: int | None = None

    def table(self, weight: Array, quantised: QuantisedAffine) -> bytes:
        tracer = self._tracer(
            weight.shape[1], {"embedding": Part(weight)}, {"embedding": quantised}
        )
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
        native, a = self.native, self.native.architecture
        earlier = (step for step in native.steps() if isinstance(step, int) and step < index)
        first_expert = sum(len(native.experts(step)) for step in earlier)
        tracer = self._tracer(a.width + a.side, parts, maps, smoothing, first_expert)
        return program_of(tracer, decoder.block(tracer, a, index, parts, tracer.input))

    def expert(self, parts: Parts, maps: Mapping[str, QuantisedAffine]) -> bytes:
        a = self.native.architecture
        tracer = self._tracer(a.width, parts, maps)
        result = decoder.expert(a, tracer, parts, tracer.input)
        return program_of(tracer, result, exponent=EXPERT_EXPONENT)

    def head(self, weight: Array, quantised: QuantisedAffine) -> bytes:
        a, outer = self.native.architecture, self.native.outer
        tracer = self._tracer(a.width + a.side, {"head": Part(weight)}, {"head": quantised})
        y = tracer.affine("head", decoder.head_input(tracer, a, outer, tracer.input), weight, None)
        return program_of(tracer, decoder.limited(tracer, a, y, len(weight)))

    def _tracer(
        self,
        width: int,
        parts: Parts,
        maps: Mapping[str, QuantisedAffine],
        smoothing: KeySmoothing | None = None,
        first_expert: int = 0,
    ) -> BlockTracer:
        lowered = {name: lowered_map(parts[name], quantised) for name, quantised in maps.items()}
        if ROUTER in lowered:
            lowered[ROUTER] = lowered[ROUTER]._replace(activation_bits=ROUTER_BITS)
        return BlockTracer(width, lowered, self.activation_bits, smoothing, first_expert)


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


def program_of(
    tracer: BlockTracer, result: Traced, record: dict[str, Any] | None = None, exponent: int = 0
) -> bytes:
    operations = tracer.listing.operations[: tracer.settled(result) + 1]
    return encode(Artifact(operations, exponent, INPUT_BITS, record=record or {}))
