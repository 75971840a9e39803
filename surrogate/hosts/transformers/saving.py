"""Saving a patched transformers model."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ....compiler.model.checkpoint import DERIVED
from ....runtime.errors import HdccError
from ....runtime.files import MANIFEST, PathLike
from ..checkpoints import CARRIED, matches, weight_files
from ..manifest import HostManifest
from .block import run_of
from .classes import has_own_code
from .structure import find_stack, override_method

VARIANT = "hdcc"
"""The weights are `model.hdcc.safetensors`. Under the usual name, `from_pretrained` would open the
folder too, and fill the missing blocks with random weights."""

TRAINERS_INDEX = "model.safetensors.index.json"
NO_WEIGHTS = "use hdcc.surrogate.load_model, as a patched model has no file named model.safetensors"
"""`Trainer` finds a checkpoint's weights only through the usual index, which would let
`from_pretrained` in as well. So the configuration sends that to a missing file with this name."""

LARGEST_FILE = "2GB"
"""An offloaded model's weights pass through memory one file at a time."""
SAMPLE_TOKENS = 16


def name_of(model: Any) -> str | None:
    return vars(model).get("_hdcc_name", model.name_or_path) or None


def source_of(model: Any, tokenizer: Any) -> str | None:
    return str(model.name_or_path) or None


def manifest_of(model: Any) -> HostManifest:
    stand_in = next(block.mesh for block in find_stack(model).blocks if run_of(block))
    return HostManifest("transformers", extras=stand_in.extras, own_code=has_own_code(model))


def save(model: Any, folder: Path, tokenizer: Any, checkpoint: Path | None) -> None:
    type(model).save_pretrained(model, folder, max_shard_size=LARGEST_FILE, variant=VARIANT)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if checkpoint and (unused := _unused_tensors(model, checkpoint, folder)):
        save_file(unused, folder / CARRIED, metadata={"format": "pt"})


def route_saving(model: Any, fill_folder: Callable[..., None], undo: ExitStack) -> None:
    override_method(model, "save_pretrained", partial(_save_pretrained, model, fill_folder), undo)


def _save_pretrained(
    model: Any,
    fill_folder: Callable[..., None],
    save_directory: PathLike,
    *args: Any,
    **kwargs: Any,
) -> None:
    """A patched model's own `save_pretrained`, which writes the meshes too."""
    folder = Path(save_directory)
    if weight_files(folder) and not (folder / MANIFEST).exists():
        raise HdccError(f"cannot save to {folder}: it holds the weights of another model")

    def write() -> None:
        type(model).save_pretrained(model, folder, *args, **kwargs | {"variant": VARIANT})

    def write_for_trainer() -> None:
        write()
        files = {key: path.name for path in weight_files(folder) for key in _keys(path)}
        config = json.loads((folder / "config.json").read_bytes())
        config["transformers_weights"] = NO_WEIGHTS
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        (folder / TRAINERS_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))

    if not kwargs.get("is_main_process", True):
        return write()
    # The weights to save may not be the model's own, or may be spread over several processes.
    whole = kwargs.get("state_dict") is None and not torch.distributed.is_initialized()
    fill_folder(model, folder, write_for_trainer, folder, check=whole)


def _unused_tensors(model: Any, checkpoint: Path, folder: Path) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors that are neither in the saved model nor in a replaced block."""
    stack, wrappers = find_stack(model), {"model", "language_model", model.base_model_prefix}

    def plain(key: str) -> str:
        """Checkpoints and classes wrap the same weights in different modules."""
        return ".".join(part for part in key.split(".") if part not in wrappers)

    saved = [key for path in weight_files(folder) for key in _keys(path)]
    held = set(map(plain, [*saved, *model.state_dict()]))
    replaced = tuple(
        plain(f"{stack.path}.{index}.") for index, block in enumerate(stack.blocks) if run_of(block)
    )
    unused: dict[str, torch.Tensor] = {}
    for path in weight_files(checkpoint):
        keys = [
            key
            for key in _keys(path)
            if not (plain(key) in held or plain(key).startswith(replaced) or matches(key, DERIVED))
        ]
        if keys:
            tensors = _tensors(path)
            unused |= {key: tensors[key].clone().contiguous() for key in keys}
    return unused


def _keys(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(_tensors(path))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _tensors(path: Path) -> dict[str, torch.Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    found: dict[str, torch.Tensor] = torch.load(path, "cpu", weights_only=True)
    return found
