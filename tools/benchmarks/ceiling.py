"""The least time that a call could take on this CPU, from two measured rates."""

import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any

import cffi
import numpy as np

from ...runtime import Program
from ...runtime.format.ir import Opcode
from .shapes import aligned

_ffi = cffi.FFI()
_ffi.cdef(
    "int64_t dot_products(int64_t); int64_t read_all(void *, size_t);"
    "void repeat_step(void *, void *, void *, void *, void *, int);"
)


@cache
def probes() -> Any:
    source = str(files(__package__) / "ceiling.c")
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/ceiling.so"
        subprocess.run(
            ["cc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", built], check=True
        )
        return _ffi.dlopen(built)


def ceiling_calls(program: Program, tokens: int) -> dict[str, Callable[[], object]]:
    """The program's multiply-adds and nothing else; and one read of its weights and rows."""
    operations = program.artifact.operations
    sizes = [
        (op.width * operations[op.arguments[0]].width, op.parameters["bits"])
        for op in operations
        if op.code is Opcode.PROJECT
    ]
    rounds = tokens * sum(count for count, _ in sizes) // probes().dot_products(1)
    size = sum(count * (1 if bits <= 4 else 2 if bits <= 8 else 4) for count, bits in sizes) // 2
    size += 8 * tokens * program.width
    memory = _ffi.from_buffer(aligned(np.ones(size, np.uint8)))
    return {
        "instructions": partial(probes().dot_products, rounds),
        "bandwidth": partial(probes().read_all, memory, size),
    }
