"""Loading a saved, patched model in mlx-lm."""

import json
import runpy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm import utils

from ....runtime.errors import HdccError
from ..manifest import HostManifest
from ..refusals import untrusted
from ..runs import Run
from .model import swap
from .settings import translated


def load(folder: Path, manifest: HostManifest, runs: Sequence[Run], options: dict[str, Any]) -> Any:
    config = utils.load_config(folder)
    if manifest.host != "mlx":
        if manifest.own_code:
            raise HdccError(f"mlx cannot open {folder}, which has its own code for {manifest.host}")
        config = translated(config)
    config |= options.pop("model_config", None) or {}
    if (code := config.get("model_file")) and not options.get("trust_remote_code"):
        raise untrusted(folder)

    def classes(config: dict[str, Any]) -> Any:
        own = code and runpy.run_path(str(folder / code))
        native, arguments = (own["Model"], own["ModelArgs"]) if own else utils._get_classes(config)

        def build(settings: Any) -> Any:
            """Weights are lazy, so those of the replaced blocks are never made."""
            model = native(settings)
            swap(model, runs, None, ExitStack())
            return model

        return build, arguments

    config["model_file"] = None
    model, _ = utils.load_model(folder, model_config=config, get_model_classes=classes, **options)
    model._hdcc_name, model._hdcc_source = manifest.model, str(folder.absolute())
    return model


def reopen(folder: Path, manifest: HostManifest, runs: Sequence[Run], model: Any) -> Any:
    """Each weight that was read back equal is then shared with `model`, to spare the memory."""
    reopened = load(folder, manifest, runs, {"lazy": True, "trust_remote_code": True})
    own: Any = tree_flatten(model.parameters())
    read: Any = dict(tree_flatten(reopened.parameters()))
    for name, weight in own:
        if name in read and mx.array_equal(read.pop(name), weight, equal_nan=True).item():
            reopened.load_weights([(name, weight)], strict=False)
    return reopened


def placed(load: Callable[..., Any]) -> Any:
    """MLX has one kind of memory, and does not offload."""
    return load()


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """mlx-lm would let the original's generation settings hide stop tokens added since."""
    listed = json.loads((folder / "config.json").read_bytes()), utils.load_config(folder)
    stops = np.hstack([each.get("eos_token_id") or [] for each in listed]).astype(int).tolist()
    return utils.load_tokenizer(folder, {"trust_remote_code": trust_remote_code}, stops)
