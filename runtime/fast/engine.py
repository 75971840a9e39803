"""The fast engine: the C library's entry points, with their workspaces and threads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..format.artifact import Artifact
from ..format.ir import Integers, Opcode
from ..rows import FLOAT32, Q24, BadValue, Rows, input_limit
from ..stream import State
from .native import Workspaces, ffi, lib, message, start_threads

BYTES, FLOATS, INTEGERS = (ffi.typeof(f"{kind}[]") for kind in ("char", "float", "int64_t"))
SEQUENCES, FORMATS = ffi.typeof("hdcc_sequence[]"), ffi.typeof("hdcc_formats *")
FORMAT_OF_TYPE = {FLOAT32: lib.HDCC_FLOAT32, Q24: lib.HDCC_Q24, np.dtype("f2"): lib.HDCC_FLOAT16}

# Bound once: a one-token call is short enough for attribute look-ups to show.
_step, _from_buffer, _empty, _ndarray = lib.hdcc_step, ffi.from_buffer, np.empty, np.ndarray
_buffer = ffi.buffer


def describe_call(
    states: Sequence[State], x: Rows, lengths: Sequence[int], y: Rows, shift: int
) -> tuple[Any, Any]:
    """The formats and sequences for `hdcc_run`. They point into the states, `x` and `y`."""
    source, target = _from_buffer(BYTES, x.view(np.uint8)), _from_buffer(BYTES, y.view(np.uint8))
    x_row, y_row = x.shape[1] * x.itemsize, y.shape[1] * y.itemsize
    table, start = [], 0
    for state, tokens in zip(states, map(int, lengths), strict=True):
        table.append((state, tokens, source + start * x_row, target + start * y_row))
        start += tokens
    kinds = [FORMAT_OF_TYPE.get(rows.dtype, lib.HDCC_BFLOAT16) for rows in (x, y)]
    return ffi.new(FORMATS, [*kinds, shift]), ffi.new(SEQUENCES, table)


class FastEngine:
    def __init__(self, handle: Any, artifact: Artifact, threads: int) -> None:
        self._artifact, self._width = artifact, artifact.operations[0].width
        self.workspaces = Workspaces("hdcc_workspace", handle, start_threads(threads))
        self._idle = self.workspaces.idle

    def shortcut(self, state: State, x: Any, out: Any) -> Rows | None:
        if type(x) is not _ndarray or x.dtype is not FLOAT32:
            return None
        shape = x.shape
        if len(shape) != 2 or shape[1] != self._width:
            return None
        if out is None:
            out = _empty(shape, FLOAT32)
        elif type(out) is not _ndarray or out.dtype is not FLOAT32 or out.shape != shape:
            return None
        try:
            source, target = _from_buffer(FLOATS, x), _from_buffer(FLOATS, out, True)
        except ValueError:  # strided, or read-only
            return None
        idle = self._idle
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = self.workspaces.take()
        # An interruption lands when C returns. One token is over too soon for that to matter.
        before = _buffer(state)[:] if state and shape[0] > 1 else None
        try:
            return None if _step(workspace, state, source, target, shape[0]) else out
        except BaseException:
            if before is not None:
                _buffer(state)[:] = before
            raise
        finally:
            idle.append(workspace)

    def run_rows(
        self, states: Sequence[State], x: Rows, lengths: Sequence[int], y: Rows, shift: int
    ) -> None:
        formats, sequences = describe_call(states, x, lengths, y, shift)
        status = self.workspaces.call(lib.hdcc_run, formats, sequences, len(sequences))
        if status == lib.HDCC_BAD_INPUT:
            index, failed = next((i, s) for i, s in enumerate(sequences) if s.status)
            limit = input_limit(self._artifact, x)
            raise BadValue(index, failed.bad_token, failed.bad_channel, limit)
        if status:
            raise InputError(message(status))

    def values(self, state: State, u: Integers) -> list[Integers]:
        u = np.ascontiguousarray(u, Q24).reshape(-1, self._width)
        results = [
            np.empty((len(u), op.width + (op.code is Opcode.NARROW)), Q24)
            for op in self._artifact.operations
        ]
        pointers = [_from_buffer(INTEGERS, result) for result in results]
        given = _from_buffer(INTEGERS, u)
        status = self.workspaces.call(lib.hdcc_tap, state, given, len(u), pointers)
        if status:
            raise InputError(message(status))
        return results
