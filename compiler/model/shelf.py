"""A model's stages, kept on disk while it is compiled, so that memory holds one at a time."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, NamedTuple

from ...runtime.files import PathLike
from ...runtime.format.model_file import Role, Stage


class _Place(NamedTuple):
    role: Role
    file: "_File"
    at: int
    size: int


class _File:
    """It has no name, so it is gone once the last shelf that uses it is, or the process."""

    def __init__(self, folder: PathLike | None) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, stage: Stage) -> _Place:
        at = self._file.seek(0, os.SEEK_END)
        return _Place(stage.role, self, at, self._file.write(stage.data))

    def read(self, at: int, size: int) -> bytes:
        self._file.seek(at)
        return self._file.read(size)


class Shelf:
    """Used as a list of stages is."""

    def __init__(self, folder: PathLike | None = None) -> None:
        """`folder` is by default the system's for temporary files."""
        self._folder, self._file = folder, _File(folder)
        self._places: list[_Place] = []

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Stage:
        role, file, at, size = self._places[index]
        return Stage(role, file.read(at, size))

    def __setitem__(self, index: int, stage: Stage) -> None:
        self._places[index] = self._file.put(stage)

    def __iter__(self) -> Iterator[Stage]:
        return (self[index] for index in range(len(self)))

    def append(self, stage: Stage) -> None:
        self._places.append(self._file.put(stage))

    def copy(self) -> "Shelf":
        """It takes room only for the stages that are then changed."""
        other = Shelf(self._folder)
        other._places = self._places.copy()
        return other
