"""The IR: a list of operations, each of which defines one value. See docs/spec/arithmetic.md."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

FRACTION_BITS = 24
MAX_WIDTH = 1 << 16
MAX_ARGUMENTS = 8
MAX_GAIN = 15
MUTED = 255
"""In place of a gain: the channel counts as zero."""
NO_ESCAPE = -1
ROW_EXPONENTS = (-100, 24)

Integers = NDArray[np.int64]


class Opcode(IntEnum):
    INPUT = 0
    CONSTANT = 1
    GATHER = 2
    CONCATENATE = 3
    ADD = 4
    CLIP = 5
    RELU = 6
    BIND = 7
    LAG = 8
    PREFIX_MEAN = 9
    DECAY = 10
    NORMALISE = 11
    FIRST = 12
    NARROW = 13
    PROJECT = 14


PARAMETERS: dict[Opcode, tuple[str, ...]] = {
    Opcode.CONSTANT: ("shift",),
    Opcode.CLIP: ("bits",),
    Opcode.LAG: ("tokens",),
    Opcode.DECAY: ("shift",),
    Opcode.NARROW: ("bits", "centre_shift", "escape"),
    Opcode.PROJECT: ("bits",),
}

TABLES: dict[Opcode, tuple[tuple[str, str], ...]] = {
    Opcode.CONSTANT: (("values", "<i4"),),
    Opcode.GATHER: (("indices", "<u2"),),
    Opcode.NARROW: (("centres", "<i2"), ("gains", "u1")),
    Opcode.PROJECT: (("multipliers", "u1"), ("exponents", "i1"), ("planes", "u1")),
}
"""Each blob's arrays, in order. All have an entry a channel; `planes` is [row, plane, byte]."""


@dataclass(frozen=True, eq=False)
class Operation:
    code: Opcode
    width: int
    arguments: tuple[int, ...]
    parameters: dict[str, int]
    tables: dict[str, NDArray[Any]]

    @property
    def name(self) -> str:
        return self.code.name.lower()

    @property
    def payload(self) -> int:
        return sum(self.tables[key].size * np.dtype(kind).itemsize for key, kind in self.layout)

    @property
    def layout(self) -> tuple[tuple[str, str], ...]:
        return TABLES.get(self.code, ())

    @property
    def state_rows(self) -> int:
        """How many rows of `width` 32-bit words it keeps for a sequence."""
        if self.code is Opcode.LAG:
            return self.parameters["tokens"]
        return {Opcode.PREFIX_MEAN: 2, Opcode.DECAY: 1}.get(self.code, 0)


def to_planes(weights: NDArray[np.integer[Any]], bits: int) -> NDArray[np.uint8]:
    """Two's-complement bit-planes of a matrix, as [row, plane, byte], lowest bits first."""
    words = weights.astype(np.int16)
    planes = [
        np.packbits((words >> bit).astype(np.uint8) & 1, axis=1, bitorder="little")
        for bit in range(bits)
    ]
    return np.stack(planes, axis=1)
