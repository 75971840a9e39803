"""Saving a patched mlx-lm model."""

import copy
import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import utils

from ....compiler.model.checkpoint import DERIVED
from ..checkpoints import CARRIED, checkpoint_of, matches, weight_files
from ..manifest import HostManifest
from .settings import translated

SAMPLE_TOKENS = 4
"""Few, because on a CPU each token costs MLX as much as a whole call costs torch."""


def name_of(model: Any) -> str | None:
    """mlx-lm records no name, so only a model that hdcc opened has one."""
    return getattr(model, "_hdcc_name", None)


def source_of(model: Any, tokenizer: Any) -> str | None:
    """A model from `mlx_lm.load` knows no folder, but its tokenizer does."""
    if known := getattr(model, "_hdcc_source", None):
        return str(known)
    source = getattr(tokenizer, "name_or_path", None)
    if (checkpoint := checkpoint_of(source)) is None:
        return None
    config = utils.load_config(checkpoint)
    shape = ("model_type", "hidden_size", "num_hidden_layers")
    same = all(
        getattr(model.args, name, config[name]) == config[name] for name in shape if name in config
    )
    return source if same else None


def manifest_of(model: Any) -> HostManifest:
    return HostManifest("mlx", own_code=not type(model).__module__.startswith("mlx_lm."))


def save(model: Any, folder: Path, tokenizer: Any, checkpoint: Path | None) -> None:
    config = translated(utils.load_config(checkpoint)) if checkpoint else {}
    if not _describes(config, model):
        config |= dataclasses.asdict(model.args)
    quantised = {
        path: {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
        for path, module in model.named_modules()
        if "scales" in module
    }
    for settings in (config, config.get("text_config") or {}):
        for name in ("quantization", "quantization_config", "transformers_weights"):
            settings.pop(name, None)
    if quantised:
        config["quantization"] = next(iter(quantised.values())) | quantised
        config["quantization_config"] = config["quantization"]
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        if stops := getattr(tokenizer, "eos_token_ids", None):
            config["eos_token_id"] = [stops] if isinstance(stops, int) else sorted(stops)
    utils.save_model(folder, model)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))
    if checkpoint and (unused := _unused_tensors(model, checkpoint)):
        mx.save_safetensors(str(folder / CARRIED), unused)


def route_saving(model: Any, fill_folder: Callable[..., None], undo: ExitStack) -> None:
    """An mlx-lm model has no method that saves it."""


def _describes(config: dict[str, Any], model: Any) -> bool:
    with suppress(TypeError, KeyError):  # A setting is missing.
        return bool(type(model.args).from_dict(json.loads(json.dumps(config))) == model.args)
    return False


def _unused_tensors(model: Any, checkpoint: Path) -> dict[str, mx.array]:
    """The checkpoint's tensors that the model's `sanitize` throws away, as yet unread."""
    tensors: dict[str, mx.array] = {}
    for path in weight_files(checkpoint):
        tensors |= mx.load(str(path))  # type: ignore[arg-type]
    if not hasattr(model, "sanitize"):
        return {}

    def kind(key: str) -> str:
        """Tensors that differ only in their block or expert share one fate."""
        block = re.search(r"\.(\d+)\.", key)
        beyond = block and int(block[1]) >= len(model.layers)
        return re.sub(r"\.\d+\.", ".beyond." if beyond else ".within.", key)

    def sanitized(without: Collection[str] = ()) -> dict[str, mx.array]:
        """`sanitize` may change its model, so each call has a new one, whose weights are lazy."""
        fresh = type(model)(copy.deepcopy(model.args))
        return dict(fresh.sanitize({k: v for k, v in tensors.items() if k not in without}))

    used, doubtful = sanitized(), defaultdict(set)
    kept = set(map(id, used.values()))
    for key, tensor in tensors.items():
        tied = matches(key, ("lm_head.*", "*.lm_head.*"))  # It is thrown away only if it is a copy.
        if id(tensor) not in kept and not tied and not matches(key, DERIVED):
            doubtful[kind(key)].add(key)
    unused: dict[str, mx.array] = {}
    for keys in doubtful.values():
        with suppress(LookupError):  # It needs them.
            if sanitized(without=keys).keys() == used.keys():
                unused |= {key: tensors[key] for key in keys}
    return unused
