"""A stream's call on two fixed buffers, with every argument for the C library made beforehand.

Inside a model, a one-token call meets cold caches, and checking its arguments in Python takes
longer than the mesh does.
"""

import weakref
from typing import Any

import numpy as np

from .chain import Chain
from .fast import BYTES, FORMAT_OF_TYPE, FORMATS, SEQUENCES, FastEngine
from .native import ffi, lib
from .rows import Q24, Rows, as_rows, check_out
from .stream import Stream


class Repeating:
    """`repeating()` is `stream(x, out=y)`. Nothing else may advance the stream meanwhile."""

    def __init__(self, stream: Stream, x: Rows, y: Rows) -> None:
        self.stream, self.x, self.y = stream, x, y
        runner: Any = stream.runner
        links: list[Any] = runner._links if isinstance(runner, Chain) else [(runner, 0)]
        self._calls: list[tuple[Any, ...]] = []
        self._buffers = [x, *(np.empty(x.shape, Q24) for _ in links[1:]), y]
        plain = as_rows(x, runner.width) is x and x.ndim == 2 and not np.may_share_memory(x, y)
        if not plain or not all(isinstance(program.engine, FastEngine) for program, _ in links):
            return
        check_out(y, x)
        exponent = links[0][0].artifact.exponent
        for index, (program, at) in enumerate(links):
            ends = self._buffers[index : index + 2]
            pointers = [ffi.from_buffer(BYTES, rows.view(np.uint8)) for rows in ends]
            kinds = [FORMAT_OF_TYPE.get(rows.dtype, lib.HDCC_BFLOAT16) for rows in ends]
            shift, exponent = exponent - program.artifact.exponent, program.artifact.exponent
            workspace = program.engine._take_workspace()
            weakref.finalize(self, program.engine._idle.append, workspace)
            sequence = ffi.new(SEQUENCES, [(stream.state + at, len(x), *pointers)])
            self._calls.append((workspace, ffi.new(FORMATS, [*kinds, shift]), sequence, 1))

    def __call__(self) -> None:
        calls = self._calls
        before = self.stream.memory[:] if len(calls) > 1 else None
        for arguments in calls:
            if _run(*arguments):
                break
        else:
            if calls:
                return
        if before is not None:
            self.stream.memory[:] = before
        self.stream(self.x, self.y)  # The long way, which also names what went wrong.


_run = lib.hdcc_run
