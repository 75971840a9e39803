"""Stop strings, found by the C library as docs/spec/sampling.md has it."""

from collections.abc import Sequence

from .native import ffi, lib


def find_stop(text: bytes, stops: Sequence[bytes]) -> tuple[int, int | None]:
    """How many bytes of `text` can be shown, and the index of the stop that follows them, if any.

    With no stop, the other bytes could begin one: hold them back, and pass them again.
    """
    given = [ffi.from_buffer(stop) for stop in stops]
    table = ffi.new("hdcc_stop[]", [(stop, len(stop)) for stop in given])
    shown = ffi.new("size_t *")
    found = lib.hdcc_find_stop(text, len(text), table, len(table), shown)
    return shown[0], found - table if found else None
