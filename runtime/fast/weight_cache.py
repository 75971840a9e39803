"""The cache of packed weights, which lets a model that was opened before be mapped and not read.

An entry is named by what the weights depend on: the model's hash, the kernel set and the build of
the library. Beside it is a list of the files that were found to hold that model, each with its size
and times. A file that is not listed as it stands is checked against its hashes again.
"""

import hashlib
import json
import mmap
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from ..cache_folder import cache_folder, is_shared_between_machines
from ..errors import HdccError
from ..files import replacing
from .native import LIBRARY

LEAST_BYTES = 32 << 20
"""A smaller model is read in a moment."""
USUAL_MEGABYTES = 64_000
PACKED, SOURCES, LOCK = ".packed", ".json", "lock"

Stamp = list[int]


class Entry:
    """Its methods raise an OSError where the cache cannot be used."""

    def __init__(self, source: Path, digest: bytes, isa: str) -> None:
        self._source, self._stamp, self._size = source.resolve(), _stamp(source), _size(source)
        key = hashlib.sha256(digest + isa.encode() + _build()).hexdigest()[:32]
        self._path = _private_folder() / f"{key}{PACKED}"

    def mapped(self) -> mmap.mmap:
        with self._path.open("rb") as file:
            _check_private(os.fstat(file.fileno()))
            if not os.fstat(file.fileno()).st_size:
                raise OSError("the entry is empty")
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(OSError, AttributeError):  # Only some builds of Linux have huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping

    def knows_source(self) -> bool:
        return _unchanged_sources(self._path).get(str(self._source)) == self._stamp

    def record_use(self) -> None:
        """The caller has found the source to be sound. The list's time is that of the last use."""
        sources = _unchanged_sources(self._path) | {str(self._source): self._stamp}
        with replacing(self._path.with_suffix(SOURCES), durable=False) as file:
            file.write(json.dumps(sources).encode())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Processes that start together then pack once, and map the same file."""
        from filelock import FileLock

        with FileLock(self._path.with_name(LOCK)):
            yield

    def write(self, pack: Callable[[BinaryIO], None]) -> None:
        self.remove()
        _make_room(self._path.parent, self._size + self._size // 16)
        # A crash may leave it damaged, which its checksums then show.
        with replacing(self._path, durable=False) as file:
            if sys.platform != "win32":
                os.fchmod(file.fileno(), 0o600)
            pack(file)
        self.record_use()

    def remove(self) -> None:
        _remove(self._path)


def is_worth_caching(source: Path) -> bool:
    return source.is_file() and LEAST_BYTES <= _size(source) <= _budget()


def clear() -> None:
    for entry in _entries():
        _remove(entry)


def remove_unused() -> None:
    """Removes each entry whose files are all gone or changed."""
    for entry in _entries():
        if not _unchanged_sources(entry):
            with suppress(PermissionError):  # On Windows, a process has it open.
                _remove(entry)


def _entries() -> list[Path]:
    return list(cache_folder("weights").glob(f"*{PACKED}"))


def _budget() -> int:
    given = os.environ.get("HDCC_WEIGHT_CACHE_MB") or str(USUAL_MEGABYTES)
    if not given.isdecimal():
        raise HdccError(f"HDCC_WEIGHT_CACHE_MB is {given!r}: give a whole number, or 0 for none")
    return int(given) * 10**6


def _make_room(folder: Path, size: int) -> None:
    """It removes those longest unused. The cache takes at most half of the room on its disk."""
    remove_unused()
    entries = sorted(_entries(), key=lambda entry: entry.with_suffix(SOURCES).stat().st_mtime_ns)
    used = sum(map(_size, entries))
    room = min(_budget(), (shutil.disk_usage(folder).free + used) // 2) - size
    if room < 0:
        raise OSError("the cache has no room")
    while used > room:
        used -= _size(entries[0])
        _remove(entries.pop(0))


def _remove(entry: Path) -> None:
    """A process that has it mapped keeps it."""
    for suffix in PACKED, SOURCES:
        entry.with_suffix(suffix).unlink(missing_ok=True)


def _unchanged_sources(entry: Path) -> dict[str, Stamp]:
    try:
        listed = dict(json.loads(entry.with_suffix(SOURCES).read_bytes()))
        return {path: stamp for path, stamp in listed.items() if _stamp(Path(path)) == stamp}
    except (OSError, ValueError, TypeError):
        return {}


def _stamp(path: Path) -> Stamp:
    """Any write changes it. There is none for a file that is gone."""
    try:
        found = path.stat()
    except (OSError, ValueError):
        return []
    return [found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def _size(path: Path) -> int:
    return path.stat().st_size


def _private_folder() -> Path:
    folder = cache_folder("weights")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private(folder.stat())
    if is_shared_between_machines(folder):
        raise OSError("another machine could delete a mapped file, which would end this process")
    return folder


def _check_private(found: os.stat_result) -> None:
    """The engine trusts packed weights, so no other account may have had a hand in them."""
    if sys.platform != "win32" and (
        found.st_uid != os.geteuid() or found.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    ):
        raise PermissionError("the cache is open to other accounts")


@cache
def _build() -> bytes:
    return hashlib.sha256(LIBRARY.read_bytes()).digest()
