"""The files of an original model: where they are, and which of them a saved model takes along."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from ...compiler.model.hub import open_repository
from ...compiler.names import cached_folder
from ...runtime.errors import HdccError
from ...runtime.files import MANIFEST, PathLike

CARRIED = "carried.safetensors"
"""A checkpoint's tensors that its host does not load. No host's loader looks for this name."""
WEIGHTS = (
    *("model*.safetensors*", "pytorch_model*", "consolidated*", "tf_model*", "flax_model*"),
    *("rust_model*", "original", "metal", "coreml", "openvino", "onnx", CARRIED),
    *("adapter_config.json", "adapter_model.*", "*adapters.safetensors"),
)
"""At a checkpoint's top level: the model's weights in any format, and an adapter for them."""
EXPORTS = ("*.onnx", "*.onnx_data", "*.tflite", "*.mlmodel", "*.mlpackage", "*.gguf")
"""The whole model in an exported format, in any of the checkpoint's folders."""
PRIVATE = (
    *(".*", "__pycache__", "*.partial", "checkpoint-*", "runs", "wandb", "logs", "*.log"),
    *("optimizer.*", "scheduler.*", "scaler.*", "rng_state*", "train*_args.*", "trainer_state.*"),
    *("data", "dataset", "datasets", "*.jsonl", "*.csv", "*.tsv", "*.parquet", "*.arrow", "*.gz"),
    *("*.npy", "*.npz", "*.hdc", MANIFEST, "report.json", "report.html"),
    *("*.states", "*.text", "*.checkpoint"),
    *("token", "token.*", "*[-_.]token", "*[-_]token.*", "stored_tokens", "*api[-_]key*", "*.env"),
    *("credentials*", "secret", "secrets", "secret.*", "secrets.*", "*.pem", "*.key", "id_rsa*"),
)
"""What training, hdcc or a login left in the folder. It may hold a user's text or credentials."""


def checkpoint_of(source: str | None) -> Path | None:
    """The folder that a model was loaded from, if it is still on this machine."""
    if not source:
        return None
    return Path(source) if (Path(source) / "config.json").is_file() else cached_folder(source)


def fetch_companions(source: str | None, commit: str | None = None) -> None:
    """Loading a model from the Hub fetches only what running it takes, and so not its licence."""
    if not source or Path(source).exists():
        return
    if not commit and (folder := cached_folder(source)):
        commit = folder.name
    if commit:
        anywhere = [*EXPORTS, *PRIVATE]
        names = [*WEIGHTS, *anywhere, *(f"*/{name}" for name in anywhere)]
        unwanted = [*names, *(f"{name}/*" for name in names)]
        with suppress(HdccError):  # Offline, the checkpoint is what this machine has of it.
            repository = open_repository(source, commit)
            repository.fetch(name for name in repository.files if not matches(name, unwanted))


def weight_files(checkpoint: Path) -> list[Path]:
    """The files that hold the checkpoint's tensors."""
    names = {path.name for path in checkpoint.glob("model*.safetensors")}
    for index in checkpoint.glob("model.safetensors.index*.json"):
        names |= set(json.loads(index.read_bytes())["weight_map"].values())
    names = names or {path.name for path in checkpoint.glob("pytorch_model*.bin")}
    return [path for name in sorted({*names, CARRIED}) if (path := checkpoint / name).is_file()]


def companions(checkpoint: Path, leave_out: Iterable[PathLike | None] = ()) -> Iterator[Path]:
    """The checkpoint's other files: its licence, processors, code and the like."""
    skipped = {Path(path).resolve() for path in [*leave_out, *weight_files(checkpoint)] if path}

    def wanted(path: Path) -> bool:
        unwanted = [*EXPORTS, *PRIVATE, *(WEIGHTS if path.parent == checkpoint else ())]
        elsewhere = path.resolve() in skipped or (path / MANIFEST).exists()
        return not elsewhere and not matches(path.name, unwanted)

    for root, folders, files in os.walk(checkpoint):
        folders[:] = [name for name in sorted(folders) if wanted(Path(root, name))]
        paths = (Path(root, name) for name in sorted(files))
        yield from (path for path in paths if path.is_file() and wanted(path))


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
