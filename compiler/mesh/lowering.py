"""Traces a mesh's definition into the Q24 IR."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...runtime.format.ir import Opcode, Operation
from ..graph.listing import CLIP_BITS, Listing
from ..graph.ops import Array
from .definition import Mesh
from .projection import RowGroup


def lower(mesh: Mesh, quantised: Mapping[str, list[RowGroup]]) -> list[Operation]:
    """The mesh's operations, with each affine map as `quantised` has it."""
    tracer = _Tracer(mesh.width, quantised)
    return tracer.operations[: mesh.update(tracer, 0) + 1]


class _Tracer:
    """`Ops` on the indices of operations."""

    def __init__(self, width: int, quantised: Mapping[str, list[RowGroup]]) -> None:
        self._listing = Listing(width)
        self.operations = self._listing.operations
        self._quantised = quantised

    def _shared(self, operation: Operation) -> int:
        """Maps that read one value in the same way share its quantised activations."""
        identity = operation.code, operation.arguments, operation.parameters
        for index, other in enumerate(self.operations):
            if (other.code, other.arguments, other.parameters) == identity and all(
                np.array_equal(table, other.tables[key]) for key, table in operation.tables.items()
            ):
                return index
        return self._listing.append(operation)

    def affine(
        self, name: str, x: int, weight: Array, bias: Array, first_bias: Array | None = None
    ) -> int:
        parts, results = self._quantised[name], []
        for part in parts:
            offset = sum(term.offset for term in part.terms)
            total = self.constant(x, bias[part.rows] + offset)
            if first_bias is not None:
                first = self.constant(x, first_bias[part.rows] + offset)
                total = self._listing.like_first(Opcode.FIRST, total, first)
            for term in part.terms:
                source = x if term.columns is None else self._listing.gather(x, term.columns)
                narrowed = self._shared(replace(term.narrow, arguments=(source,)))
                for projection in term.projections:
                    total = self._listing.append(replace(projection, arguments=(narrowed, total)))
            results.append(total)
        order = np.argsort(np.concatenate([part.rows for part in parts]))
        return self._listing.gather(self.concatenate(results), order)

    def constant(self, like: int, vector: Array) -> int:
        return self._listing.constant(vector)

    def channels(self, x: int, start: int, stop: int) -> int:
        return self._listing.gather(x, np.arange(start, stop))

    def concatenate(self, parts: Sequence[int]) -> int:
        return self._listing.concatenate(parts)

    def add(self, x: int, y: int) -> int:
        return self._listing.like_first(Opcode.ADD, x, y)

    def clip(self, x: int) -> int:
        return self._listing.like_first(Opcode.CLIP, x, bits=CLIP_BITS)

    def relu(self, x: int) -> int:
        return self._listing.like_first(Opcode.RELU, x)

    def bind(self, x: int, y: int) -> int:
        return self._listing.like_first(Opcode.BIND, x, y)

    def lag(self, x: int, tokens: int) -> int:
        return self._listing.like_first(Opcode.LAG, x, tokens=tokens)

    def prefix_mean(self, x: int) -> int:
        return self._listing.like_first(Opcode.PREFIX_MEAN, x)

    def decay(self, x: int, shift: int) -> int:
        return self._listing.like_first(Opcode.DECAY, x, shift=shift)

    def delta_rule(
        self,
        queries: int,
        keys: int,
        values: int,
        forgets: int,
        writes: int,
        key_heads: int,
        corrects: bool = True,
    ) -> int:
        return self._listing.delta_rule(
            (queries, keys, values, forgets, writes), key_heads, corrects
        )

    def normalise(self, x: int, reference: int) -> int:
        return self._listing.like_first(Opcode.NORMALISE, x, reference)

    def zero_first(self, x: int) -> int:
        return self._listing.like_first(Opcode.FIRST, x)
