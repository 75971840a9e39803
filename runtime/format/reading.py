"""Reading any part of a model's file, from any thread."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from ..open_files import held_open

Reader = Callable[[int, int], bytes]
"""From a place in the file and a size, those bytes."""


def reader_of(source: Path | bytes) -> Reader:
    """The file stays open, so that it can be read again even after another takes its name."""
    if isinstance(source, bytes):
        return lambda at, size: source[at : at + size]
    file, lock = held_open(source), threading.Lock()

    def read(at: int, size: int) -> bytes:
        if sys.platform != "win32":  # A forked process shares the file's position.
            return os.pread(file.fileno(), size, at)
        with lock:
            file.seek(at)
            return file.read(size)

    weakref.finalize(read, file.close)
    return read
