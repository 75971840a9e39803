"""The C library, through cffi."""

import runpy
import sys
from importlib.metadata import distribution
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from ..errors import ArtifactError, HdccError

DISTRIBUTION = "hdcc-q24"

# Found through the package's metadata, because a clone named hdcc can shadow the install.
PREFIX = Path(str(distribution(DISTRIBUTION).locate_file("hdcc/runtime/libhdcc")))
"""Holds the `include` and `lib` folders."""

ffi: Any = runpy.run_path(str(PREFIX / "binding.py"))["ffi"]
lib: Any = ffi.dlopen(
    str(PREFIX / "lib" / ("libhdcc.dylib" if sys.platform == "darwin" else "libhdcc.so"))
)


def text(pointer: Any) -> str:
    return str(ffi.string(pointer), errors="replace")


def message(status: int) -> str:
    return text(lib.hdcc_message(status))


def kernel_sets() -> list[str]:
    """The kernel sets that this CPU runs, best first."""
    return [text(name) for name in takewhile(bool, map(lib.hdcc_isa, count()))]


def validate(data: bytes, isa: str | None = None) -> Any:
    """The C program for an artifact's bytes. This is the one validator, for both engines."""
    name = ffi.NULL if isa is None else ffi.new("char[]", isa.encode())
    handle, detail = ffi.new("hdcc_program **"), ffi.new("hdcc_detail *")
    status = lib.hdcc_load(data, len(data), ffi.new("hdcc_options *", [name]), handle, detail)
    if status == lib.HDCC_UNKNOWN_ISA:
        raise HdccError(f"{text(detail.text)}; it has {', '.join(kernel_sets())}")
    if status == lib.HDCC_NO_MEMORY:
        raise MemoryError(text(detail.text))
    if status:
        raise ArtifactError(text(detail.text))
    return ffi.gc(handle[0], lib.hdcc_free)
