"""Files that stay open for long, and locks on them, on POSIX systems and on Windows."""

import os
import sys
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _READ, _SHARE_ALL, _OPEN_EXISTING, _OPEN_ALWAYS = 0x80000000, 7, 3, 4
    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.restype = ctypes.c_ssize_t
    _create_file.argtypes = (
        *(wintypes.LPCWSTR, wintypes.DWORD, wintypes.DWORD, wintypes.LPVOID),
        *(wintypes.DWORD, wintypes.DWORD, wintypes.HANDLE),
    )

    def _descriptor(path: Path, create: bool) -> int:
        how = _OPEN_ALWAYS if create else _OPEN_EXISTING
        if (handle := _create_file(str(path), _READ, _SHARE_ALL, None, how, 0, None)) == -1:
            error = ctypes.get_last_error()
            raise OSError(0, ctypes.FormatError(error), str(path), error)
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def _lock(descriptor: int) -> None:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            raise BlockingIOError from None

else:
    import fcntl

    def _descriptor(path: Path, create: bool) -> int:
        return os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY, 0o666)

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def held_open(path: Path, create: bool = False) -> BinaryIO:
    """For reading. Even on Windows, the file can be renamed or deleted meanwhile."""
    return open(path, "rb", opener=lambda *_: _descriptor(path, create))


def locked(path: Path, create: bool = False) -> BinaryIO:
    """The lock lasts until the file is closed. If another has it, a BlockingIOError is raised."""
    file = held_open(path, create)
    try:
        _lock(file.fileno())
    except BaseException:
        file.close()
        raise
    return file
