"""From a path to its files, through folders, archives and packing; and from bytes to text."""

import io
import tarfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

import chardet
from xopen import xopen

from ...compiler.scratch import LOCK
from ...runtime.errors import HdccError
from ...runtime.files import MANIFEST

PACKED = (".gz", ".bz2", ".xz", ".zst")
HIDDEN, BROKEN = "hidden files or folders", "broken links or special files"


class NotText(HdccError):
    """A file of another kind. Among other files it is left out, and alone it is an error."""


class File(NamedTuple):
    name: str
    """The file's name, as error messages give it."""
    suffix: str
    """The suffix in lower case, ignoring one for compression such as `.gz`."""
    data: bytes
    alone: bool
    """Whether the user named this very file."""


def files_in(path: Path, left_out: Counter[str]) -> Iterator[File]:
    """One at a time, unpacked, and in the order of their names."""
    alone = not path.is_dir()
    for file in [path] if alone else _walk(path, set(), left_out):
        yield from _unpacked(str(file), file.read_bytes(), alone, left_out)


def decode(file: File) -> tuple[str, str]:
    """The file's text, with plain line ends, and the name of its encoding."""
    encoding = chardet.detect(file.data, max_bytes=len(file.data) + 1)["encoding"]
    if encoding is None and file.data:
        raise NotText(f"{file.name} is not text, nor a kind of table that hdcc reads")
    try:
        return io.TextIOWrapper(io.BytesIO(file.data), encoding).read(), encoding or "utf-8"
    except (UnicodeError, LookupError) as error:
        raise NotText(f"{file.name} is not whole text in any one encoding: {error}") from None


def _walk(folder: Path, visited: set[Path], left_out: Counter[str]) -> Iterator[Path]:
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    for path in sorted(folder.iterdir()):
        if _hidden(path.name):
            left_out[HIDDEN] += 1
        elif (path / MANIFEST).exists() or (path / LOCK).exists():
            left_out["folders that hdcc wrote"] += 1
        elif path.is_dir():
            yield from _walk(path, visited, left_out)
        elif path.is_file():
            yield path
        else:
            left_out[BROKEN] += 1


def _unpacked(name: str, data: bytes, alone: bool, left_out: Counter[str]) -> Iterator[File]:
    plain = PurePath(name.lower())
    suffix = plain.with_suffix("").suffix if plain.suffix in PACKED else plain.suffix
    try:
        with xopen(io.BytesIO(data), "rb", threads=0) as file:
            data = file.read()
        members = _members(suffix, data)
    except MemoryError:
        raise
    except Exception as error:  # each way of packing has errors of its own, with no common base
        raise HdccError(f"cannot unpack {name}, which may be cut short: {error}") from None
    if members is None:
        yield File(name, suffix, data, alone)
        return
    for inner in sorted(members):
        if any(map(_hidden, PurePath(inner).parts)):
            left_out[HIDDEN] += 1
        else:
            yield from _unpacked(f"{name}/{inner}", members.pop(inner), False, left_out)


def _members(suffix: str, data: bytes) -> dict[str, bytes] | None:
    """The files of an archive, or None if it is not one."""
    if suffix == ".zip":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return {m.filename: archive.read(m) for m in archive.infolist() if not m.is_dir()}
    if suffix in (".tar", ".tgz"):
        with tarfile.open(fileobj=io.BytesIO(data)) as tape:
            return {m.name: f.read() for m in tape if m.isfile() and (f := tape.extractfile(m))}
    return None


def _hidden(name: str) -> bool:
    return name.startswith(".") and name != ".."
