"""Writing a file so that nothing of the user's is lost.

Readers see the old file or the whole new one. An output never takes the place of an input, or of
a file of another kind.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .errors import HdccError

PathLike = str | os.PathLike[str]

MANIFEST = "hdcc.json"
"""Marks a result: a folder from `compress` or `save_model`, with its artifacts in `meshes/`."""
WHOLE_MODEL = "model.hdc"
"""The artifact of a result that is one whole model."""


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
    if kind and target.parent.name == "meshes" and (target.parents[1] / MANIFEST).exists():
        raise HdccError(f"{output} is part of a saved model: choose another name")


@contextmanager
def replacing(path: PathLike, kind: Kind | None = None) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only if the block ends without an error."""
    check_output(path, kind)
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name[:64]}.{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_output(path, kind)
        draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        draft.unlink(missing_ok=True)


def artifacts_in(path: PathLike) -> list[Path]:
    """The artifact at `path`, or those of the result folder there, in the order of their blocks."""
    folder = Path(path)
    if not folder.is_dir():
        return [folder]
    if (folder / WHOLE_MODEL).is_file():
        return [folder / WHOLE_MODEL]
    if not (folder / MANIFEST).is_file():
        raise HdccError(
            f"{path} is a folder, and not a result of hdcc: it has no {MANIFEST} or {WHOLE_MODEL}"
        )
    meshes = sorted(folder.glob("meshes/[0-9]*-[0-9]*.hdc"), key=lambda p: (len(p.name), p.name))
    if not meshes:
        raise HdccError(f"{path} holds no compiled mesh: compile one with `hdcc compile MESH.npz`")
    return meshes
