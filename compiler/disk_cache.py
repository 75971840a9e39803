"""Work that is kept on disk, so that memory holds little of it and a stopped run can resume."""

import hashlib
import json
import os
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ..runtime.errors import HdccError
from ..runtime.files import PathLike, replacing
from .progress import track

Arrays = Mapping[str, Any]

SECONDS_BETWEEN_SAVES = 20
SEAL_BYTES = hashlib.sha256().digest_size


class Folder:
    """A file for each entry. It ends in its hash, so that a damaged one counts as absent."""

    def __init__(self, path: PathLike) -> None:
        self.path, self.found, self.written = Path(path), set[str](), set[str]()

    def __contains__(self, key: str) -> bool:
        if key in self.found or key in self.written:
            return True
        if (self.path / key).exists():
            data = memoryview((self.path / key).read_bytes())
            if hashlib.sha256(data[:-SEAL_BYTES]).digest() == data[-SEAL_BYTES:]:
                self.found.add(key)
        return key in self.found

    def write(self, key: str, data: bytes | memoryview) -> None:
        with replacing(self.path / key) as file:
            file.write(data)
            file.write(hashlib.sha256(data).digest())
        self.written.add(key)

    def remove_used(self) -> None:
        """Removes the entries that this object found or wrote."""
        for key in self.found | self.written:
            (self.path / key).unlink(missing_ok=True)
        self.found, self.written = set(), set()

    def read(self, key: str, at: int = 0, size: int | None = None) -> bytes:
        if key not in self:
            raise HdccError(f"{self.path / key} is missing or damaged: delete its folder")
        with (self.path / key).open("rb") as file:
            end = file.seek(-SEAL_BYTES, os.SEEK_END)
            file.seek(at)
            return file.read(end - at if size is None else size)


class Scratch:
    """One file for all entries. It has no name, so not even a killed process leaves it behind."""

    def __init__(self, folder: PathLike | None = None) -> None:
        """`folder` is by default the system's for temporary files."""
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._spans: dict[str, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def __contains__(self, key: str) -> bool:
        return key in self._spans

    def write(self, key: str, data: bytes | memoryview) -> None:
        self._spans[key] = self._file.seek(0, os.SEEK_END), self._file.write(data)

    def read(self, key: str, at: int = 0, size: int | None = None) -> bytes:
        start, whole = self._spans[key]
        self._file.seek(start + at)
        return self._file.read(whole - at if size is None else size)


@dataclass(frozen=True)
class DiskCache:
    """Bytes or arrays, by name. Work is found by what it was made from, so none is stale."""

    storage: Folder | Scratch
    origin: str = ""

    def made_from(self, *things: Any) -> "DiskCache":
        """For work that also depends on `things`: JSON data, with any arrays in it."""
        described = json.dumps([self.origin, things], default=lambda array: array.tolist())
        return replace(self, origin=hashlib.sha256(described.encode()).hexdigest()[:24])

    def key(self, name: object) -> str:
        return f"{self.origin}-{name}".replace(" ", "-")

    def __contains__(self, name: object) -> bool:
        return self.key(name) in self.storage

    def write(self, name: object, data: bytes | memoryview) -> None:
        self.storage.write(self.key(name), data)

    def read(self, name: object, at: int = 0, size: int | None = None) -> bytes:
        return self.storage.read(self.key(name), at, size)

    def __setitem__(self, name: object, arrays: Arrays) -> None:
        """A number is kept as an array, and None is left out."""
        given = {key: np.asarray(a, order="C") for key, a in arrays.items() if a is not None}
        self.write(name, safetensors.numpy.save(given))

    def __getitem__(self, name: object) -> Arrays:
        stored = safetensors.numpy.load(self.read(name))
        return {key: array if array.ndim else array.item() for key, array in stored.items()}

    def get(self, name: object) -> Arrays:
        """There are no arrays in an entry that is absent."""
        return self[name] if name in self else {}  # noqa: SIM401

    def once(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        if name not in self:
            self[name] = make()
        return self[name]

    def fold(
        self,
        title: str,
        items: Sequence[Any],
        start: Callable[[], Arrays],
        advance: Callable[[Any, Arrays], Arrays],
    ) -> Arrays:
        """Advance a state by each item. Items that an earlier run got past are not done again."""
        state = self.get(title) or start()
        saved, lasting = time.monotonic(), isinstance(self.storage, Folder)
        for at in track(range(state.get("done", 0), len(items)), title):
            state = advance(items[at], state)
            if lasting and (
                at + 1 == len(items) or time.monotonic() - saved > SECONDS_BETWEEN_SAVES
            ):
                self[title], saved = {**state, "done": at + 1}, time.monotonic()
        return state
