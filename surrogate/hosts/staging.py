"""A temporary folder that holds exactly the model of a checkpoint, for a host to load.

Left to themselves, the frameworks drop an adapter or leave it unmerged, and mlx-lm reads weight
files that an earlier save left behind.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from ...compiler.model.adapters import Adapted
from ...compiler.model.checkpoint import CONFIG, TOKENIZER_FILES, Checkpoint, read_json
from ...compiler.model.native import NativeModel
from ...compiler.model.tensors import Tensors
from ...runtime.errors import HdccError
from .checkpoints import companions, matches

NARROW_TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
SHARD_BYTES = 1 << 29
MERGE_IT = "Merge it with peft's `merge_and_unload` or `mlx_lm.fuse`, and give what that saves"


def stage(checkpoint: Checkpoint, folder: Path, exact: bool) -> None:
    """Link the checkpoint's files into `folder`, and write its weights anew if it has an adapter.

    With `exact`, merged tensors stay in float32, as the compiler has them. Otherwise they are
    rounded to the checkpoint's type.
    """
    files = {path.relative_to(checkpoint.folder): path for path in companions(checkpoint.folder)}
    if checkpoint.text_folder != checkpoint.folder:
        files = {name: p for name, p in files.items() if not matches(str(name), TOKENIZER_FILES)}
    if adapter := checkpoint.adapter:
        own = TOKENIZER_FILES if checkpoint.text_folder == adapter else ()
        for pattern in *own, "generation_config.json":
            files |= {path.relative_to(adapter): path for path in adapter.glob(pattern)}
        del files[Path(CONFIG)]
        _write_merged(checkpoint, folder, exact)
    else:
        files |= {Path(f"model-{path.name}"): path for path in checkpoint.weights}
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(path.resolve())


def _write_merged(checkpoint: Checkpoint, folder: Path, exact: bool) -> None:
    config = read_json(checkpoint.folder / CONFIG)
    if "quantization" in config:
        raise HdccError(f"a host cannot merge an adapter into quantised weights. {MERGE_IT}")
    try:
        native = NativeModel(checkpoint)
    except HdccError as error:
        raise HdccError(f"cannot merge the adapter, since {error}. {MERGE_IT}") from None
    base, text = Tensors(checkpoint.weights, {}), config.get("text_config") or config
    stored = text.get("dtype") or config.get("dtype") or config.get("torch_dtype")
    tensors = _merged(native, base, NARROW_TYPES.get(str(stored), np.float32), exact)
    places: dict[str, str] = {}
    for number, shard in enumerate(_shards(tensors)):
        name = f"model-{number:05}.safetensors"
        save_file(shard, folder / name, {"format": "mlx" if base.saved_by_mlx else "pt"})
        places |= dict.fromkeys(shard, name)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.pop("transformers_weights", None)
    text["vocab_size"] = native.architecture.vocabulary
    config["tie_word_embeddings"] = text["tie_word_embeddings"] = native.tied
    (folder / CONFIG).write_text(json.dumps(config, indent=2))


def _merged(
    native: NativeModel, base: Tensors, narrow: Any, exact: bool
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Every tensor by its stored name. A head that the adapter unties is a new one."""
    merged = native.tensors
    assert isinstance(merged, Adapted)
    for name in base.shapes | ({} if native.tied else merged.shapes):
        values = (merged if name in merged.shapes else base).read(name)
        rounded = values.astype(narrow)
        may_round = name in merged.changed and not exact
        kept = rounded if may_round or np.array_equal(rounded, values) else values
        yield base.stored_name(name) if name in base.shapes else name, np.ascontiguousarray(kept)


def _shards(tensors: Iterator[tuple[str, NDArray[Any]]]) -> Iterator[dict[str, NDArray[Any]]]:
    shard: dict[str, NDArray[Any]] = {}
    for name, values in tensors:
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = values
    yield shard
