"""A patched model as a folder: the remaining weights, the meshes and the tokenizer."""

import os
import shutil
from pathlib import Path
from typing import Any

from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ..hosts import Host, choose_host, framework_named, framework_of
from .inventory import record_files
from .manifest import has_tokenizer, read_manifest
from .swap import attached
from .windows import runs


def save_model(model: Any, folder: PathLike, tokenizer: Any = None) -> None:
    """Save a patched model to a new or empty folder, which appears whole or not at all.

    A transformers model knows where its tokenizer is. With mlx-lm, pass it.
    """
    if not attached(model):
        raise HdccError("this model has no mesh attached: save it with its own library")
    target = Path(folder).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise HdccError(f"cannot save to {folder}: it exists, and is not an empty folder")
    draft = target.with_name(f".{target.name}.{os.urandom(6).hex()}")
    draft.mkdir(parents=True)
    try:
        framework_of(model).save(model, draft, tokenizer)
        record_files(draft)
        draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def check_saveable(host: Host) -> None:
    """Refuse, before any work, a model that could not be patched and saved whole."""
    with host.running():
        framework_of(host.model).probe(host.model)


def load_model(
    folder: PathLike,
    host: str | None = None,
    *,
    engine: str = "fast",
    threads: int = 1,
    **options: Any,
) -> Any:
    """Open a saved, patched model, by default in the host that saved it.

    `options` go to the host's loader: `dtype` and `device_map`, or mlx-lm's `lazy`.
    """
    path = Path(folder)
    manifest = read_manifest(path)
    windows = manifest.windows(path, engine, threads)
    return framework_named(host or manifest.host).load(path, manifest, runs(windows), options)


def load_tokenizer(folder: PathLike, host: str | None = None) -> Any:
    """The tokenizer of a saved, patched model, as that host's `generate` wants it."""
    path = Path(folder)
    host = choose_host(host or read_manifest(path).host)
    if not has_tokenizer(path):
        raise HdccError(
            f"{folder} has no tokenizer: pass one to save_model, or copy its files there"
        )
    return framework_named(host).load_tokenizer(path)
