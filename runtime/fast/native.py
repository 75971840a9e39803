"""The C library, through cffi."""

import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distribution
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ArtifactError, HdccError

DISTRIBUTION = "hdcc-q24"

# Found through the package's metadata, because a clone named hdcc can shadow the install.
PREFIX = Path(str(distribution(DISTRIBUTION).locate_file("hdcc/runtime/libhdcc")))
"""Holds the `include` and `lib` folders."""
SUFFIX = {"darwin": "dylib", "win32": "dll"}.get(sys.platform, "so")
LIBRARY = PREFIX / "lib" / f"libhdcc.{SUFFIX}"

ffi: Any = runpy.run_path(str(PREFIX / "binding.py"))["ffi"]
lib: Any = ffi.dlopen(str(LIBRARY))


def text(pointer: Any) -> str:
    return str(ffi.string(pointer), errors="replace")


def message(status: int) -> str:
    return text(lib.hdcc_message(status))


def kernel_sets() -> list[str]:
    """The kernel sets that this CPU runs, best first."""
    return [text(name) for name in takewhile(bool, map(lib.hdcc_isa, count()))]


@contextmanager
def options_for(isa: str | None) -> Iterator[Any]:
    name = ffi.NULL if isa is None else ffi.new("char[]", isa.encode())
    yield ffi.new("hdcc_options *", [name])


def check_load(status: int, detail: Any) -> None:
    if status == lib.HDCC_UNKNOWN_ISA:
        raise HdccError(f"{text(detail.text)}; it has {', '.join(kernel_sets())}")
    if status == lib.HDCC_NO_MEMORY:
        raise MemoryError(text(detail.text))
    if status:
        raise ArtifactError(text(detail.text))


def validate(data: bytes, isa: str | None = None) -> Any:
    """The C program for a mesh's bytes. This is the one validator, for both engines."""
    handle, detail = ffi.new("hdcc_program **"), ffi.new("hdcc_detail *")
    with options_for(isa) as options:
        check_load(lib.hdcc_load(data, len(data), options, handle, detail), detail)
    return ffi.gc(handle[0], lib.hdcc_free)


def start_threads(count: int) -> Any:
    """A pool, or NULL for one thread."""
    if count == 1:
        return ffi.NULL
    pool = ffi.new("hdcc_threads **")
    if lib.hdcc_pool_create(count, pool):
        raise MemoryError(f"cannot start {count} threads")
    return ffi.gc(pool[0], lib.hdcc_pool_free)


class Workspaces:
    """The workspaces of one program or model: as many as calls have ever run at once."""

    def __init__(self, kind: str, owner: Any, threads: Any) -> None:
        self._kind, self._given = kind, (owner, threads)
        self._memory: list[Any] = []
        self.idle: list[Any] = []

    def take(self) -> Any:
        try:
            return self.idle.pop()
        except IndexError:
            size = getattr(lib, f"{self._kind}_size")(*self._given)
            memory, made = ffi.from_buffer(np.empty(size, np.uint8)), ffi.new(f"{self._kind} **")
            if getattr(lib, f"{self._kind}_init")(*self._given, memory, size, made):
                raise MemoryError("cannot make a workspace") from None
            self._memory.append(memory)
            return made[0]

    def call(self, function: Any, *arguments: Any) -> Any:
        workspace = self.take()
        try:
            return function(workspace, *arguments)
        finally:
            self.idle.append(workspace)
