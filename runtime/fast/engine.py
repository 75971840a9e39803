"""The fast engine: the C library's entry points, with their workspaces and threads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..format.artifact import Artifact
from ..format.ir import Integers, Opcode
from ..rows import FLOAT32, Q24, BadValue, Rows, input_limit
from ..stream import State
from .native import ffi, lib, message

BYTES, FLOATS, INTEGERS = (ffi.typeof(f"{kind}[]") for kind in ("char", "float", "int64_t"))
SEQUENCES, FORMATS = ffi.typeof("hdcc_sequence[]"), ffi.typeof("hdcc_formats *")
FORMAT_OF_TYPE = {FLOAT32: lib.HDCC_FLOAT32, Q24: lib.HDCC_Q24, np.dtype("f2"): lib.HDCC_FLOAT16}
NULL = ffi.NULL

# Bound once: a one-token call is short enough for attribute look-ups to show.
_step, _from_buffer, _empty, _ndarray = lib.hdcc_step, ffi.from_buffer, np.empty, np.ndarray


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
        self._handle, self._artifact = handle, artifact
        self._width = artifact.operations[0].width
        self._threads = NULL
        if threads > 1:
            pool = ffi.new("hdcc_threads **")
            if lib.hdcc_pool_create(threads, pool):
                raise MemoryError(f"cannot start {threads} threads")
            self._threads = ffi.gc(pool[0], lib.hdcc_pool_free)
        self.idle: list[Any] = []
        self._memory: list[Rows] = []

    def take_workspace(self) -> Any:
        """An idle workspace, or a new one: there are as many as calls have ever run at once."""
        try:
            return self.idle.pop()
        except IndexError:
            memory = np.empty(lib.hdcc_workspace_size(self._handle, self._threads), np.uint8)
            made = ffi.new("hdcc_workspace **")
            pointer = _from_buffer(memory)
            if lib.hdcc_workspace_init(self._handle, self._threads, pointer, len(memory), made):
                raise MemoryError("cannot make a workspace") from None
            self._memory.append(memory)
            return made[0]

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
        idle = self.idle
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = self.take_workspace()
        failed = _step(workspace, state, source, target, shape[0])
        idle.append(workspace)
        return None if failed else out

    def run_rows(
        self, states: Sequence[State], x: Rows, lengths: Sequence[int], y: Rows, shift: int
    ) -> None:
        formats, sequences = describe_call(states, x, lengths, y, shift)
        workspace = self.take_workspace()
        status = lib.hdcc_run(workspace, formats, sequences, len(sequences))
        self.idle.append(workspace)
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
        workspace = self.take_workspace()
        status = lib.hdcc_tap(workspace, state, _from_buffer(INTEGERS, u), len(u), pointers)
        self.idle.append(workspace)
        if status:
            raise InputError(message(status))
        return results
