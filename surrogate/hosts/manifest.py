"""`hdcc.json` and `meshes/`: what a saved, patched model has beside the host's own files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...compiler import FloatProgram
from ...compiler.mesh.placement import (
    MANIFEST_FORMAT,
    Placement,
    SavedMesh,
    saved_meshes,
    unreadable_manifest,
)
from ...runtime.errors import HdccError
from ...runtime.files import MANIFEST, replacing


class LogitSample(NamedTuple):
    """Some of a model's logits for a few tokens, to compare another copy of the model with."""

    tokens: list[int]
    logits: NDArray[np.float32]
    half: bool
    """Whether the model computed them in a 16-bit type."""


class Manifest(NamedTuple):
    host: str
    model: str | None = None
    extras: int | None = None
    own_code: bool | None = None
    """Whether the model's class is in the folder's Python files. None if hdcc.json does not say."""
    meshes: Sequence[SavedMesh] = ()
    sample: LogitSample | None = None
    """Some logits of the model that was saved, against which another host is checked."""
    files: dict[str, str] | None = None
    """The name and digest of each file that hdcc wrote."""

    def placements(self, folder: Path, engine: str, threads: int) -> list[Placement]:
        return [mesh.opened(folder, engine, threads) for mesh in self.meshes]

    def write(self, folder: Path) -> None:
        record = {"format": MANIFEST_FORMAT} | self._asdict()
        record["meshes"] = [
            {"blocks": [first, last], "floating": floating, "digest": digest}
            for first, last, floating, digest in self.meshes
        ]
        if self.sample is not None:
            logits = self.sample.logits.astype("<f4").tobytes().hex()
            record["sample"] = self.sample._asdict() | {"logits": logits}
        with replacing(folder / MANIFEST) as file:
            file.write(json.dumps(record, indent=2).encode())


def write_meshes(folder: Path, placements: Sequence[Placement]) -> list[SavedMesh]:
    (folder / "meshes").mkdir(parents=True, exist_ok=True)
    meshes = []
    for first, last, program in placements:
        mesh = SavedMesh(first, last, isinstance(program, FloatProgram), program.digest)
        if mesh.floating:
            program.mesh.save(folder / mesh.file)
        else:
            with replacing(folder / mesh.file) as file:
                file.write(program.data)
        meshes.append(mesh)
    return meshes


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise HdccError(f"{folder} is not a patched model: {cause}")
    try:
        record = json.loads(path.read_bytes())
        meshes = saved_meshes(record, folder)
        sample, files = record.get("sample"), record.get("files")
        if sample is not None:
            logits = np.frombuffer(bytes.fromhex(sample["logits"]), "<f4")
            tokens = list(map(int, sample["tokens"]))
            sample = LogitSample(tokens, logits.reshape(len(tokens), -1), bool(sample["half"]))
        described = record["host"], record["model"], record["extras"], record.get("own_code")
        return Manifest(*described, meshes, sample, None if files is None else dict(files))
    except HdccError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise unreadable_manifest(folder, error) from error
