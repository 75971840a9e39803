"""The literal engine: runs the stored planes with AND and popcount, one operation at a time."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from ..errors import InputError
from ..fast.native import ffi, lib, message
from ..format.artifact import Artifact
from ..format.ir import Integers, Opcode, Operation
from ..rows import FLOAT32, MAX_POSITION, Q24, BadValue, Rows, input_limit
from ..stream import State
from . import arithmetic

STATE_HEADER_WORDS = 6
PLAIN: Final = ("C_CONTIGUOUS", "ALIGNED", "WRITEABLE")
"""One array type for numba to compile for, whatever the caller's flags."""
CHUNK_VALUES = 1 << 18


class LiteralEngine:
    def __init__(self, artifact: Artifact, bits: list[int]) -> None:
        self._artifact, self._bits = artifact, bits
        self.tables = [_widened_tables(op) for op in artifact.operations]
        """Each operation's tables as int64; a projection's `planes` are [plane, word, row]."""
        self._state_words = STATE_HEADER_WORDS + sum(
            op.state_rows * op.width for op in artifact.operations
        )
        self._chunk = max(1, CHUNK_VALUES // sum(op.width for op in artifact.operations))

    def run_rows(
        self, states: Sequence[State], x: Rows, lengths: Sequence[int], y: Rows, shift: int
    ) -> None:
        start = 0
        for sequence, (state, tokens) in enumerate(zip(states, lengths, strict=True)):
            for first in range(0, tokens, self._chunk):
                rows = slice(start + first, start + min(first + self._chunk, tokens))
                given = x[rows] if x.dtype == Q24 else x[rows].astype(FLOAT32, copy=False)
                u = self._to_q24(given, shift)
                bad = np.abs(u) > 1 << self._artifact.input_bits
                if bad.any():
                    token, channel = np.argwhere(bad)[0]
                    limit = input_limit(self._artifact, x)
                    raise BadValue(sequence, first + int(token), int(channel), limit)
                self._write(given, u, self.values(state, u)[-1], y[rows])
            start += tokens

    def _to_q24(self, x: Rows, shift: int) -> Integers:
        if x.dtype == Q24:
            return arithmetic.from_q24(_flat(x), shift).reshape(x.shape)
        words = _flat(x.view(np.int32))
        return arithmetic.from_floats(words, self._artifact.exponent).reshape(x.shape)

    def _write(self, x: Rows, u: Integers, update: Integers, y: Rows) -> None:
        if y.dtype == Q24:
            y[...] = u + update
            return
        exact = x.dtype == Q24
        bits = arithmetic.to_floats(_flat(u + update if exact else update), self._artifact.exponent)
        if not exact:
            bits = arithmetic.add_floats(_flat(x.view(np.int32)), bits)
        with np.errstate(over="ignore"):
            y[...] = bits.view(FLOAT32).reshape(y.shape)

    def values(self, state: State, u: Integers) -> list[Integers]:
        return self.values_and_widths(state, u)[0]

    def values_and_widths(
        self, state: State, u: Integers
    ) -> tuple[list[Integers], dict[int, Integers]]:
        """Every operation's result, and for each `narrow` the bits of each token's operand."""
        words = np.frombuffer(ffi.buffer(state, 4 * self._state_words), np.int32)
        position, at = int(words[STATE_HEADER_WORDS - 1]), STATE_HEADER_WORDS
        if position + len(u) > MAX_POSITION:
            raise InputError(message(lib.HDCC_TOO_LONG))
        values = [arithmetic.trimmed(np.require(u, Q24, PLAIN))]
        widths: dict[int, Integers] = {}
        for index, op in enumerate(self._artifact.operations[1:], 1):
            memory = words[at : at + op.state_rows * op.width].reshape(-1, op.width)
            at += memory.size
            result = np.ascontiguousarray(self._apply(index, values, widths, memory, position))
            if self._bits[index] == 64 and op.code in _MAY_NEED_TRIMMING:
                result = arithmetic.trimmed(result)
            values.append(result)
        words[STATE_HEADER_WORDS - 1] += len(u)
        return values, widths

    def _apply(
        self,
        index: int,
        values: list[Integers],
        widths: dict[int, Integers],
        memory: arithmetic.Words,
        position: int,
    ) -> Integers:
        op, tables, tokens = self._artifact.operations[index], self.tables[index], len(values[0])
        given = [values[argument] for argument in op.arguments]
        match op.code:
            case Opcode.CONSTANT:
                return np.tile(tables["values"], (tokens, 1))
            case Opcode.GATHER:
                return given[0].take(tables["indices"], axis=1)
            case Opcode.CONCATENATE:
                return np.concatenate(given, axis=1)
            case Opcode.ADD:
                a, b = map(arithmetic.trimmed, given) if self._bits[index] == 64 else given
                return a + b
            case Opcode.CLIP:
                return np.clip(given[0], -1 << op.parameters["bits"], 1 << op.parameters["bits"])
            case Opcode.RELU:
                return np.maximum(given[0], 0)
            case Opcode.BIND:
                return arithmetic.bind(*given)
            case Opcode.LAG:
                return arithmetic.lag(given[0], memory, position)
            case Opcode.PREFIX_MEAN:
                return arithmetic.prefix_mean(given[0], memory, position)
            case Opcode.DECAY:
                return arithmetic.decay(given[0], memory, op.parameters["shift"])
            case Opcode.NORMALISE:
                return arithmetic.normalise(*given)
            case Opcode.FIRST:
                is_first = position + np.arange(tokens)[:, None] == 0
                return np.where(is_first, given[1] if len(given) == 2 else 0, given[0])
            case Opcode.NARROW:
                bits, escape = op.parameters["bits"], op.parameters["escape"]
                operand, widths[index] = arithmetic.narrow(
                    given[0], tables["centres"], tables["gains"], bits, escape
                )
                return operand
            case _:
                stored = (tables[key] for key in ("planes", "multipliers", "exponents"))
                planes, multipliers, exponents = stored
                return arithmetic.project(
                    given[0], widths[op.arguments[0]], planes, multipliers, exponents, given[1]
                )


_MAY_NEED_TRIMMING = (Opcode.CONCATENATE, Opcode.ADD, Opcode.FIRST)


def _flat(rows: Rows) -> Rows:
    return np.require(rows, requirements=PLAIN).reshape(-1)


def _widened_tables(op: Operation) -> dict[str, Integers]:
    tables = {key: table.astype(Q24) for key, table in op.tables.items() if key != "planes"}
    if op.code is Opcode.CONSTANT:
        tables["values"] = arithmetic.trimmed(tables["values"][None] << op.parameters["shift"])
    if op.code is Opcode.NARROW:
        tables["centres"] <<= op.parameters["centre_shift"]
    if op.code is Opcode.PROJECT:
        planes = op.tables["planes"]
        words = np.pad(planes, [(0, 0), (0, 0), (0, -planes.shape[2] % 8)]).view("<i8")
        tables["planes"] = np.ascontiguousarray(words.transpose(1, 2, 0))
    return tables
