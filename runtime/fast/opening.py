"""Having the C library load a model: from its file, or from the cache of packed weights."""

import mmap
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import ArtifactError
from ..format.model_file import ModelFile, stated_digest
from ..format.reading import Reader
from .native import check_load, ffi, kernel_sets, lib, options_for
from .weight_cache import Entry, is_worth_caching


@dataclass(frozen=True)
class Loader:
    """Each way gives an `hdcc_model *`, which frees itself."""

    source: Path | bytes
    read: Reader
    isa: str | None
    pool: Any

    def from_file(self) -> Any:
        if isinstance(self.source, Path):
            return self._load(lib.hdcc_model_load_file, self._path)
        return self._load(lib.hdcc_model_load, self.source, len(self.source))

    def through_cache(self) -> Any:
        """Whatever goes wrong there, the file is read, and that says what is wrong with it."""
        if isinstance(self.source, Path) and is_worth_caching(self.source):
            with suppress(OSError, ArtifactError, MemoryError):
                isa = self.isa or os.environ.get("HDCC_ISA") or kernel_sets()[0]
                entry = Entry(self.source, stated_digest(self.read), isa)
                return self._from_entry(entry) or self._packed_anew(entry)
        return self.from_file()

    def _from_entry(self, entry: Entry) -> Any:
        """None if the entry is absent or damaged."""
        try:
            model = self._from_mapping(entry.mapped())
        except (OSError, ArtifactError):
            return None
        if not entry.knows_source():
            ModelFile.open(self.read, bytes(lib.hdcc_model_describe(model).digest)).check()
        with suppress(OSError):  # The cache may be on a disk that is full, or only for reading.
            entry.record_use()
        return model

    def _packed_anew(self, entry: Entry) -> Any:
        with entry.locked():
            if model := self._from_entry(entry):
                return model
            entry.write(self._pack)
            try:
                return self._from_mapping(entry.mapped())
            except ArtifactError:  # Its stages are each sound, but do not fit together.
                entry.remove()
                raise

    def _from_mapping(self, mapping: mmap.mmap) -> Any:
        packed = ffi.from_buffer(mapping)
        return self._load(lib.hdcc_model_load_packed, self._path, packed, len(packed), kept=packed)

    def _pack(self, file: BinaryIO) -> None:
        lock, errors = threading.Lock(), list[BaseException]()

        def write(_: Any, at: int, data: Any, size: int) -> int:
            with lock:
                file.seek(at)
                file.write(ffi.buffer(data, size))
            return 0

        writer = ffi.callback("hdcc_writer", write, 1, lambda _, error, __: errors.append(error))
        detail = ffi.new("hdcc_detail *")
        with options_for(self.isa) as options:
            status = lib.hdcc_model_pack(self._path, writer, ffi.NULL, options, self.pool, detail)
        if errors:
            raise errors[0]
        check_load(status, detail)

    def _load(self, function: Callable[..., int], *arguments: Any, kept: Any = None) -> Any:
        """The model's destructor holds `kept`, which therefore lives as long as the model."""
        made, detail = ffi.new("hdcc_model **"), ffi.new("hdcc_detail *")
        with options_for(self.isa) as options:
            check_load(function(*arguments, options, self.pool, made, detail), detail)
        return ffi.gc(made[0], lambda model, kept=kept: lib.hdcc_model_free(model))

    @property
    def _path(self) -> bytes:
        return os.fsencode(self.source)
