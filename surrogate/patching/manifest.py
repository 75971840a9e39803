"""`hdcc.json` and `meshes/`: what a saved, patched model has beside the host's own files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...compiler import FloatProgram
from ...runtime.errors import HdccError
from ...runtime.files import replacing
from ..hosts import public_name
from .windows import Placement, open_mesh

NAME = "hdcc.json"
FORMAT = 1


class Manifest(NamedTuple):
    host: str
    model: str | None
    extras: int | None
    meshes: list[tuple[int, int, str, str]]
    """First block, last block, suffix and digest."""
    files: dict[str, str] | None = None
    """The name and digest of each file that hdcc wrote."""

    def windows(self, folder: Path, engine: str, threads: int) -> list[Placement]:
        windows = []
        for first, last, suffix, digest in self.meshes:
            path = _path(folder, first, last, suffix)
            windows.append(Placement(first, last, open_mesh(path, engine, threads)))
            if windows[-1].program.digest != digest:
                raise HdccError(f"{path} is not the mesh that this model was saved with")
        return windows


def write_meshes(
    folder: Path, windows: Sequence[Placement], host: str, model: str | None, extras: int | None
) -> None:
    if skipped := [window for window in windows if window.program is None]:
        raise HdccError(f"a model cannot be saved while {skipped[0]} are skipped")
    (folder / "meshes").mkdir(parents=True, exist_ok=True)
    meshes = []
    for first, last, program in windows:
        floating = isinstance(program, FloatProgram)
        path = _path(folder, first, last, "npz" if floating else "hdc")
        if floating:
            program.mesh.save(path)
        else:
            with replacing(path) as file:
                file.write(program.data)
        meshes.append({"blocks": [first, last], "floating": floating, "digest": program.digest})
    record = {
        "format": FORMAT,
        "host": host,
        "model": model and public_name(model),
        "extras": extras,
        "meshes": meshes,
    }
    with replacing(folder / NAME) as file:
        file.write(json.dumps(record, indent=2).encode())


def read_manifest(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        cause = f"it has no {NAME}" if folder.is_dir() else "there is no such folder"
        raise HdccError(f"{folder} is not a patched model: {cause}")
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT:
            raise ValueError(f"it has format {record['format']}, and this hdcc reads {FORMAT}")
        meshes = [
            (
                int(m["blocks"][0]),
                int(m["blocks"][1]),
                "npz" if m["floating"] else "hdc",
                m["digest"],
            )
            for m in record["meshes"]
        ]
        files = dict(record["files"]) if "files" in record else None
        return Manifest(record["host"], record["model"], record["extras"], meshes, files)
    except (ValueError, LookupError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise HdccError(f"cannot read {path}: {cause}") from error


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*")) or any(folder.glob("vocab.*"))


def _path(folder: Path, first: int, last: int, suffix: str) -> Path:
    return folder / "meshes" / f"{first}-{last}.{suffix}"
