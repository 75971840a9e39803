"""A program's operations, as a tracer adds them. A value is the index of its operation."""

import math
from collections.abc import Sequence

import numpy as np

from ...runtime.format.ir import FRACTION_BITS, MAX_ARGUMENTS, Opcode, Operation, to_planes
from ...runtime.format.trellis import to_strands
from .ops import CLIP, UNIT_EPSILON, Array

CLIP_BITS = FRACTION_BITS + int(math.log2(CLIP))


class Listing:
    def __init__(self, width: int) -> None:
        self.operations = [Operation(Opcode.INPUT, width, (), {}, {})]

    def append(self, operation: Operation) -> int:
        self.operations.append(operation)
        return len(self.operations) - 1

    def width(self, x: int) -> int:
        return self.operations[x].width

    def like_first(
        self,
        code: Opcode,
        *arguments: int,
        tables: dict[str, Array] | None = None,
        **parameters: int,
    ) -> int:
        """An operation that is as wide as its first argument."""
        width = self.width(arguments[0])
        return self.append(Operation(code, width, arguments, parameters, tables or {}))

    def gather(self, x: int, indices: Array) -> int:
        if np.array_equal(indices, np.arange(self.width(x))):
            return x
        return self.append(Operation(Opcode.GATHER, len(indices), (x,), {}, {"indices": indices}))

    def concatenate(self, parts: Sequence[int]) -> int:
        if len(parts) == 1:
            return parts[0]
        joined = tuple(parts[:MAX_ARGUMENTS])
        width = sum(map(self.width, joined))
        result = self.append(Operation(Opcode.CONCATENATE, width, joined, {}, {}))
        return self.concatenate([result, *parts[MAX_ARGUMENTS:]])

    def delta_rule(self, arguments: Sequence[int], key_heads: int, corrects: bool) -> int:
        _, keys, width, heads, _ = map(self.width, arguments)
        shape = {"heads": heads, "key_heads": key_heads, "key_width": keys // key_heads}
        shape["epsilon_root"] = epsilon_root(UNIT_EPSILON / shape["key_width"])
        code = Opcode.DELTA_RULE if corrects else Opcode.STATE_SPACE
        return self.append(Operation(code, width, tuple(arguments), shape, {}))

    def constant(self, vector: Array) -> int:
        shift, values = as_shifted(vector, 31)
        return self.append(
            Operation(Opcode.CONSTANT, len(vector), (), {"shift": shift}, {"values": values})
        )


def projection(integers: Array, bits: int, multipliers: Array, exponents: Array) -> Operation:
    """A `project` of these weights and steps. Its arguments are not yet set."""
    planes = to_planes(integers, bits)
    tables = {"multipliers": multipliers, "exponents": exponents, "planes": planes}
    return Operation(Opcode.PROJECT, len(integers), (), {"bits": bits}, tables)


def trellis_projection(
    branches: Array, half_bits: int, levels: Array, multipliers: Array, exponents: Array
) -> Operation:
    """The same, for weights in a trellis code."""
    tables = {"multipliers": multipliers, "exponents": exponents, "levels": levels}
    tables["strands"] = to_strands(branches, half_bits)
    return Operation(Opcode.PROJECT_TRELLIS, len(branches), (), {"half_bits": half_bits}, tables)


def epsilon_root(epsilon: float) -> int:
    return max(1, round(math.sqrt(epsilon) * (1 << FRACTION_BITS)))


def as_shifted(values: Array, bits: int) -> tuple[int, Array]:
    """Real numbers as Q24: the least shift, and the integers of `bits` that it multiplies."""
    shift = max(0, math.frexp(np.abs(values).max())[1] + FRACTION_BITS - (bits - 1))
    most = 2 ** (bits - 1) - (bits < 31)
    return shift, np.minimum(np.rint(np.ldexp(values, FRACTION_BITS - shift)), most)
