"""A call on two fixed buffers, with every argument for the C library made beforehand.

For one token, checking arguments in Python can take longer than the mesh does.
"""

import weakref
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from .chain import Chain, Link
from .errors import HdccError, InputError
from .fast.engine import FastEngine, describe_call
from .fast.native import ffi, lib
from .permits import IN_USE
from .rows import Q24, Rows, as_rows, check_out
from .stream import Runner, Stream


class BoundCall:
    """Calling it is `target(x, out=y)`, on whatever `x` then holds. It returns `y`."""

    def __init__(self, target: Stream | Runner, x: Rows, y: Rows) -> None:
        self.target: Any = target
        self.x, self.y = x, y
        stream = target if isinstance(target, Stream) else None
        runner: Any = stream.runner if stream else target
        if not isinstance(x, np.ndarray):
            raise InputError("a bound call needs a NumPy array to read from")
        plain = as_rows(x, runner.width) is x and x.ndim == 2 and not np.may_share_memory(x, y)
        check_out(y, x)
        links = runner.links if isinstance(runner, Chain) else [Link(runner, 0, 0)]
        self._permit = stream.permit if stream else [None]
        self._buffers = [x, *(np.empty(x.shape, Q24) for _ in links[1:]), y]
        calls: list[Callable[[], int]] = []
        self._run: Callable[[], int] = partial(
            _run_all, calls, stream.memory if stream else bytearray()
        )
        engines = [e for link in links if isinstance(e := link.program.engine, FastEngine)]
        if not (plain and len(engines) == len(links) and y.flags.c_contiguous and y.dtype.isnative):
            return
        for link, engine, ends in zip(links, engines, pairwise(self._buffers), strict=True):
            workspace = engine.workspaces.take()
            weakref.finalize(self, engine.workspaces.idle.append, workspace)
            state = stream.state + link.state_at if stream else ffi.NULL
            call = describe_call([state], ends[0], [len(x)], ends[1], link.shift)
            calls.append(partial(lib.hdcc_run, workspace, *call, 1))
        if len(calls) == 1 and not (stream and len(x) > 1):
            self._run = calls[0]

    def __call__(self) -> Rows:
        permit = self._permit
        try:
            del permit[0]
        except IndexError:
            raise HdccError(IN_USE) from None
        try:
            failed = self._run()
        finally:
            permit.append(None)
        return self.target(self.x, self.y) if failed else self.y  # The long way names the fault.


def _run_all(calls: list[Callable[[], int]], memory: bytearray) -> bool:
    """Returns whether it failed, or had nothing prepared. Then no state has moved."""
    before, failed = memory[:], True
    try:
        failed = not calls or any(call() for call in calls)
    finally:
        if failed:  # or interrupted
            memory[:] = before
    return failed
