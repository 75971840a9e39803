"""The C library's heap, which a process shares with Python."""

import ctypes


def release_freed_memory() -> None:
    """glibc keeps freed blocks until it is asked. Weights and KV caches are mapped beside them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
