"""The literal engine for a mesh: the caller's rows and state, around the interpreter."""

from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from ..fast.native import ffi, lib, message
from ..format.artifact import Artifact
from ..format.ir import Integers
from ..rows import FLOAT32, MAX_POSITION, Q24, BadValue, Rows, input_limit
from ..stream import State
from . import boundary
from .interpreter import Interpreter
from .step import Notes

STATE_HEADER_WORDS = 6
CHUNK_VALUES = 1 << 18


class LiteralEngine:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._interpreter = Interpreter(artifact.operations)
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
            return boundary.from_q24(_flat(x), shift).reshape(x.shape)
        words = _flat(x.view(np.int32))
        return boundary.from_floats(words, self._artifact.exponent).reshape(x.shape)

    def _write(self, x: Rows, u: Integers, update: Integers, y: Rows) -> None:
        if y.dtype == Q24:
            y[...] = u + update
            return
        exact = x.dtype == Q24
        bits = boundary.to_floats(_flat(u + update if exact else update), self._artifact.exponent)
        if not exact:
            bits = boundary.add_floats(_flat(x.view(np.int32)), bits)
        with np.errstate(over="ignore"):
            y[...] = bits.view(FLOAT32).reshape(y.shape)

    def values(self, state: State, u: Integers, notes: Notes | None = None) -> list[Integers]:
        size = STATE_HEADER_WORDS + self._interpreter.state_words
        words = np.frombuffer(ffi.buffer(state, 4 * size), np.int32)
        position = int(words[STATE_HEADER_WORDS - 1])
        if position + len(u) > MAX_POSITION:
            raise InputError(message(lib.HDCC_TOO_LONG))
        values = self._interpreter.run(u, position, words[STATE_HEADER_WORDS:], notes)
        words[STATE_HEADER_WORDS - 1] += len(u)
        return values


def _flat(rows: Rows) -> Rows:
    return np.require(rows, requirements=("C_CONTIGUOUS", "ALIGNED", "WRITEABLE")).reshape(-1)
