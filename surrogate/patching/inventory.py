"""Which files of a saved model hdcc wrote, so that replacing the model spares all others."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ...runtime.files import MANIFEST
from ..hosts.manifest import read_manifest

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


def record_files(folder: Path, files: Iterable[Path] | None = None) -> None:
    """List `files` in `hdcc.json` as hdcc's own: by default, all that the folder holds now."""
    found = sorted(folder.rglob("*") if files is None else files)
    digests = {
        path.relative_to(folder).as_posix(): _digest(path)
        for path in found
        if path.is_file() and path != folder / MANIFEST
    }
    read_manifest(folder)._replace(files=digests).write(folder)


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
