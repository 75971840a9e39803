"""How `project_trellis` stores its weights. See docs/spec/models.md.

A row is four *strands*, and column c is in strand c % 4. A strand is a string of bits, to which
each weight adds a few. Its value depends on those and on the bits of the two weights before it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .ir import STRANDS, Opcode, Operation, from_planes

Bytes = NDArray[np.uint8]

HALF_BITS = range(4, 13)
"""The rates that there are: a weight has 2 to 6 bits, in halves."""
DECODED_BITS = 8


def branch_bits(half_bits: int) -> int:
    """A weight's *branch* is so many bits of its strand, which end with its own."""
    return max(4, (half_bits + 1) // 2)


def _branch_starts(half_bits: int, steps: int) -> list[int]:
    """In a strand with a byte of zeros before it."""
    return [8 + (step + 1) * half_bits // 2 - branch_bits(half_bits) for step in range(steps)]


def to_strands(branches: Bytes, half_bits: int) -> Bytes:
    """From each weight's branch, as [row, column], to [row, byte, strand]."""
    groups = branches.reshape(len(branches), -1, 16, STRANDS)
    packed = np.zeros((*groups.shape[:2], half_bits + 2, STRANDS), np.uint8)
    for step, start in enumerate(_branch_starts(half_bits, 16)):
        shifted = groups[:, :, step].astype(np.uint16) << start % 8
        packed[:, :, start // 8] |= shifted.astype(np.uint8)
        packed[:, :, start // 8 + 1] |= (shifted >> 8).astype(np.uint8)
    return packed[:, :, 1:-1].reshape(len(branches), -1, STRANDS)


def from_strands(strands: Bytes, half_bits: int) -> Bytes:
    """The branches that `to_strands` made these of."""
    padded = np.pad(strands, [(0, 0), (1, 1), (0, 0)]).astype(np.uint16)
    starts = np.array(_branch_starts(half_bits, 16 * strands.shape[1] // half_bits), np.uint32)
    both = padded[:, starts // 8] | padded[:, starts // 8 + 1] << 8
    branches = (both >> (starts % 8).astype(np.uint16)[:, None]).astype(np.uint8)
    branches &= (1 << branch_bits(half_bits)) - 1
    return branches.reshape(len(strands), -1)


def level_indices(branches: Bytes, half_bits: int) -> list[Bytes]:
    """For each of the four rows of levels, the entry that each weight takes."""
    states = np.pad(branches & 15, [(0, 0), (2 * STRANDS, 0)])
    earlier = [states[:, at : at + branches.shape[1]] for at in (2 * STRANDS, STRANDS, 0)]
    return [branches >> branch_bits(half_bits) - 4, *earlier]


def decoded(branches: Bytes, half_bits: int, levels: NDArray[Any]) -> NDArray[np.int8]:
    """Each weight is the sum of its four levels, wrapped to a signed byte."""
    weights = np.zeros(branches.shape, np.int8)
    for row, indices in zip(
        levels.astype(np.int8), level_indices(branches, half_bits), strict=True
    ):
        weights += row[indices]
    return weights


def integers_of(op: Operation, columns: int, rows: slice = slice(None)) -> NDArray[np.int16]:
    """The integers of either kind of projection."""
    if op.code is Opcode.PROJECT:
        return from_planes(op.tables["planes"][rows], columns)
    half_bits = op.parameters["half_bits"]
    branches = from_strands(op.tables["strands"][rows], half_bits)
    return decoded(branches, half_bits, op.tables["levels"]).astype(np.int16)


def arithmetic_bits(op: Operation) -> int:
    """The width of a projection's integers."""
    return op.parameters.get("bits", DECODED_BITS)


def stored_bits(op: Operation) -> float:
    """What each weight of a projection takes in the file."""
    return op.parameters.get("bits") or in_bits(op.parameters["half_bits"])


def in_bits(half_bits: int) -> float:
    """An int where it can be, so that it prints as one."""
    return half_bits / 2 if half_bits % 2 else half_bits // 2
