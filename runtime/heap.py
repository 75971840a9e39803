"""The C library's heap, which a process shares with Python.

glibc hands every large array back to the kernel, which must then fault in and clear the next one.
With another C library, nothing here has any effect.
"""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4


def release_freed_memory() -> None:
    """glibc keeps freed blocks until it is asked. Weights and KV caches are mapped beside them."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """It saves a training step a sixth of its time. The setting is the whole process's and lasts,
    so commands make it."""
    _set({M_TRIM_THRESHOLD: 1 << 30, M_MMAP_THRESHOLD: 1 << 26})


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keeps all freed memory, while one block after another needs the same large arrays.

    Afterwards the settings are what glibc's own come to once it has seen such arrays.
    """
    _set({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1})
    try:
        yield
    finally:
        _set({M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 1 << 25, M_TRIM_THRESHOLD: 1 << 26})
        release_freed_memory()


def _set(settings: dict[int, int]) -> None:
    if _is_glibc():
        for setting in settings.items():
            ctypes.CDLL(None).mallopt(*setting)


def _is_glibc() -> bool:
    return sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
