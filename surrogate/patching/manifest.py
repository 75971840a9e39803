"""`hdcc.json` and `meshes/`: what a saved, patched model has beside the host's own files."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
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
from ..hosts.manifest import HostManifest

UNLISTED = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model.hdcc.safetensors",
    "model*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.safetensors",
    "model.safetensors.index*.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "report.json",
    "report.html",
)
"""What hdcc 0.1 wrote beside the meshes. Its `hdcc.json` has no list of files."""


class LogitSample(NamedTuple):
    """Some of a model's logits for a few tokens, to compare another copy of the model with."""

    tokens: list[int]
    logits: NDArray[np.float32]
    half: bool
    """Whether the model computed them in a 16-bit type."""


@dataclass(frozen=True)
class Manifest(HostManifest):
    meshes: Sequence[SavedMesh] = ()
    sample: LogitSample | None = None
    """Some logits of the model that was saved, against which another host is checked."""
    files: dict[str, str] | None = None
    """The name and digest of each file that hdcc wrote. Replacing the model spares all others."""

    def placements(self, folder: Path, engine: str, threads: int) -> list[Placement]:
        return [mesh.opened(folder, engine, threads) for mesh in self.meshes]

    def write(self, folder: Path) -> None:
        record = {"format": MANIFEST_FORMAT} | vars(self)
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


def record_files(folder: Path, files: Iterable[Path] | None = None) -> None:
    """List `files` in `hdcc.json` as hdcc's own: by default, all that the folder holds now."""
    found = sorted(folder.rglob("*") if files is None else files)
    digests = {
        path.relative_to(folder).as_posix(): _digest(path)
        for path in found
        if path.is_file() and path != folder / MANIFEST
    }
    replace(read_manifest(folder), files=digests).write(folder)


def written_files(folder: Path) -> list[Path]:
    """The files that hdcc wrote there and nobody has edited since, with `hdcc.json` last."""
    manifest = read_manifest(folder)
    if manifest.files is None:
        floating = [f"floating/{mesh.first}-{mesh.last}.npz" for mesh in manifest.meshes]
        patterns = [*UNLISTED, *floating, *(mesh.file for mesh in manifest.meshes)]
        own = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    else:
        # Starting from the folder's contents means that no listed name can lead out of it.
        present = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
        own = {
            path
            for name, digest in manifest.files.items()
            if (path := present.get(name)) and path.is_file() and _digest(path) == digest
        }
    return [*sorted(own), folder / MANIFEST]


def _digest(path: Path) -> str:
    """Weights are too large to read again, so their size stands for them."""
    if path.suffix == ".safetensors":
        return f"{path.stat().st_size} bytes"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
