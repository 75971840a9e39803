"""Writing a file so that nothing of the user's is lost.

Readers see the old file or the whole new one. An output never takes the place of an input, of a
file of another kind, or of a part of a result.
"""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .errors import HdccError

PathLike = str | os.PathLike[str]

MANIFEST = "hdcc.json"
"""Marks a result: a folder from `compress` or `save_model`, with its artifacts in `meshes/`."""
WHOLE_MODEL = "model.hdc"
"""The artifact of a result that is one whole model."""
OPEN_FILES = Path("/proc/self/fd")


class Kind(NamedTuple):
    """A kind of file that hdcc writes."""

    name: str
    """As it reads in a message, such as "a mesh"."""
    recognises: Callable[[Path], bool]


def beginning_with(name: str, start: bytes) -> Kind:
    def recognises(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(start)) == start

    return Kind(name, recognises)


ARRAY = beginning_with("a NumPy array", b"\x93NUMPY")


def check_output(output: PathLike, kind: Kind | None, *inputs: PathLike | None) -> None:
    """Refuse an output that cannot be written, or that would destroy something.

    Commands call this before any work. With no `kind`, the caller has checked what is there.
    """
    _check_file(output, kind, inputs)
    if kind:
        _refuse_a_place_for_artifacts(output)


def _check_file(output: PathLike, kind: Kind | None, inputs: Iterable[PathLike | None]) -> None:
    target = Path(output).resolve()
    if not target.parent.is_dir():
        raise HdccError(f"cannot write {output}: there is no folder {target.parent}")
    if not target.exists():
        return
    if not target.is_file():
        raise HdccError(f"cannot write {output}: it is not a regular file")
    if any(path and Path(path).exists() and target.samefile(path) for path in inputs):
        raise HdccError(f"the output {output} is also an input: choose another name")
    if kind and target.stat().st_size and not kind.recognises(target):
        raise HdccError(f"{output} exists, and is not {kind.name}: choose another name")
    if kind and (_holds_meshes(target.parent) or _is_listed(target)):
        raise HdccError(f"{output} is part of a saved model: choose another name")


def _refuse_a_place_for_artifacts(output: PathLike) -> None:
    """Even a new file in one of these places would change what the result opens as."""
    target = Path(output).resolve()
    whole = target.name == WHOLE_MODEL and target.with_name(MANIFEST).exists()
    if whole or _holds_meshes(target.parent):
        verb = "is" if target.exists() else "would become"
        raise HdccError(f"{output} {verb} part of a saved model: choose another name")


def _holds_meshes(folder: Path) -> bool:
    return folder.name == "meshes" and folder.with_name(MANIFEST).exists()


def _is_listed(path: Path) -> bool:
    """Whether the manifest of a result around `path` lists it as one of its own files."""
    for folder in path.parents[:2]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            listed = json.loads((folder / MANIFEST).read_bytes())["files"]
            if path.relative_to(folder).as_posix() in listed:
                return True
    return False


def check_folder(output: Path) -> None:
    """Refuse a folder that a command cannot, or must not, put its files in."""
    if output.exists() and not output.is_dir():
        raise HdccError(f"cannot write in {output}: it is not a folder")
    if any(map(_holds_meshes, [folder := output.resolve(), *folder.parents])):
        raise HdccError(f"{output} is part of a saved model: choose another folder")


@contextmanager
def replacing(path: PathLike, kind: Kind | None = None, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only if the block ends without an error.

    Unless it is `durable`, that does not wait for the disk.
    """
    target = Path(path).resolve()
    _check_file(path, kind, ())
    if kind and target.suffix == ".hdc":
        _refuse_a_place_for_artifacts(path)
    draft = target.with_name(f".{target.name[:64]}.{os.urandom(6).hex()}")
    try:
        with _draft_file(draft) as file:
            if sys.platform != "win32" and target.exists():
                os.fchmod(file.fileno(), target.stat().st_mode)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        _check_file(path, kind, ())
        draft.replace(target)
    except OSError as error:
        if error.errno and (error.filename is None or str(draft) in _names_in(error)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        draft.unlink(missing_ok=True)


def _names_in(error: OSError) -> tuple[str, str]:
    return str(error.filename), str(error.filename2)


@contextmanager
def _draft_file(draft: Path) -> Iterator[BinaryIO]:
    """Where Linux allows it, the file has no name until it is whole, so SIGKILL leaves nothing."""
    unnamed = None
    if sys.platform == "linux" and OPEN_FILES.is_dir():
        with suppress(OSError):  # Not every file system has unnamed files.
            unnamed = os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    with draft.open("xb") if unnamed is None else os.fdopen(unnamed, "wb") as file:
        yield file
        if unnamed is not None:
            # Only with a `src_dir_fd` does Python call linkat, which follows the link in /proc.
            os.link(OPEN_FILES / str(unnamed), draft, src_dir_fd=unnamed)


def compile_first(checkpoint: PathLike) -> str:
    """The advice for someone who gave a checkpoint where a compiled model is needed."""
    command = shlex.join(["hdcc", "compile", str(checkpoint), "-o", WHOLE_MODEL])
    return f"Run `{command}`, and then give {WHOLE_MODEL} in its place"


def artifacts_in(path: PathLike) -> list[Path]:
    """The artifact at `path`, or those of the result folder there, in the order of their blocks."""
    folder = Path(path)
    if not folder.is_dir():
        return [folder]
    if (folder / WHOLE_MODEL).is_file():
        return [folder / WHOLE_MODEL]
    if not (folder / MANIFEST).is_file():
        advice = f"it has no {MANIFEST} or {WHOLE_MODEL}"
        if (folder / "config.json").exists():
            advice = f"it is a checkpoint. {compile_first(path)}"
        raise HdccError(f"{path} is a folder, and not a result of hdcc: {advice}")
    meshes = sorted(folder.glob("meshes/[0-9]*-[0-9]*.hdc"), key=lambda p: (len(p.name), p.name))
    if not meshes:
        raise HdccError(f"{path} holds no compiled mesh: compile one with `hdcc compile MESH.npz`")
    return meshes
