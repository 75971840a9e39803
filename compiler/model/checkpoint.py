"""A checkpoint's settings and tensors. It notes what is used, so that nothing is ignored unseen."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ..array_files import bfloat16

FETCHED = ("*.json", "model*.safetensors", "*.jinja", "README.md", "tokenizer.model")
DERIVED = ("*inv_freq", "*position_ids", "*.attn.bias", "*attention.bias", "*.masked_bias")
"""Tensors that old checkpoints store, and that a model computes from its settings."""
NO_EFFECT = (
    "_*", "*_version", "*_fixed", "architectures", "model_type", "*dtype", "use_cache", "task*",
    "*_token_id", "*token_ids", "*dropout*", "*pdrop", "initializer_range", "*label*", "summary_*",
    "output_*", "transformers*", "is_llama_config", "pretraining_tp", "gradient_checkpointing",
    "n_ctx", "*_implementation", "return_dict*", "is_decoder", "tokenizer_class",
    "reorder_and_upcast_attn", "do_sample", "max_length", "min_length", "temperature", "top_[kp]",
    "typical_p", "num_beam*", "*_penalty", "*ngram_size", "num_return_sequences",
    "chunk_size_feed_forward", "use_bfloat16", "predict_special_tokens",
    "attention_softmax_in_fp32", "*name_or_path", "problem_type",
)  # fmt: skip
"""Settings that concern training, generation or bookkeeping, and change no logit."""
FLOATS = ("F64", "F32", "F16", "BF16")


def find_checkpoint(model: PathLike, files: Iterable[str] = FETCHED) -> Path:
    """The folder of that name, or else the Hub's model, fetched if need be."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if folder.exists():
        raise HdccError(f"{model} is a file: give the checkpoint's folder, or its name on the Hub")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError

    try:
        return Path(
            snapshot_download(str(model), allow_patterns=list(files), ignore_patterns="*/*")
        )
    except (ValueError, OSError, HfHubHTTPError) as error:
        cause = str(error).strip().splitlines()[0]
        raise HdccError(f"{model} is no folder here, and cannot be fetched: {cause}") from None


def read_json(path: Path) -> dict[str, Any]:
    """An absent file holds nothing."""
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise HdccError(f"{path} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise HdccError(f"{path} does not hold a JSON object")
    return found


class Settings:
    """Each is taken with the value that transformers gives it where the checkpoint is silent."""

    def __init__(self, given: Mapping[str, Any], within: str = "") -> None:
        self.given, self._within = dict(given), within
        self._taken: set[str] = set()

    def take(self, key: str, default: Any = None, kind: Any = None) -> Any:
        """A null counts as absent. The kind is the default's; an int or a float is above zero."""
        self._taken.add(key)
        if (value := self.given.get(key)) is None:
            return default
        kind = kind or type(default)
        number = kind in (int, float)
        right = type(value) in (kind, int) if number else isinstance(value, kind)
        if not right or (number and not 0 < value < math.inf):
            wanted = {int: "a whole number above zero", float: "a number above zero"}
            raise self.refusal(key, f"it must be {wanted.get(kind, f'a {kind.__name__}')}")
        return value

    def need(self, key: str, kind: Any = int) -> Any:
        if (value := self.take(key, None, kind)) is None:
            raise HdccError(f"the setting {self._within}{key} is missing from config.json")
        return value

    def ignore(self, *keys: str) -> None:
        self._taken.update(keys)

    def refusal(self, key: str, why: str) -> HdccError:
        return HdccError(f"the setting {self._within}{key} is {self.given.get(key)!r:.100}: {why}")

    def finish(self) -> None:
        """Refuse any setting that is switched on, and that nothing has taken."""
        for key, value in self.given.items():
            if value and key not in self._taken and not any(fnmatch(key, p) for p in NO_EFFECT):
                raise self.refusal(
                    key,
                    "hdcc does not implement it. If it changes no logit, take it out of the file",
                )


class Tensors:
    """By their names without the wrappers that some checkpoints put in front."""

    def __init__(self, folder: Path, wrappers: Iterable[str]) -> None:
        bfloat16()
        self._where: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in _weight_files(folder):
            with self._open(path) as file:
                for stored in file.keys():  # noqa: SIM118  (it is no mapping)
                    part, name = file.get_slice(stored), stored
                    for wrapper in wrappers:
                        name = name.removeprefix(wrapper)
                    if any(fnmatch(name, p) for p in DERIVED):
                        continue
                    if part.get_dtype() not in FLOATS:
                        raise HdccError(
                            f"the tensor {stored} holds {part.get_dtype()}: "
                            "hdcc compiles a floating checkpoint, and not a quantised one"
                        )
                    if name in self._where:
                        raise HdccError(f"the checkpoint holds the tensor {name} twice")
                    self._where[name], self.shapes[name] = (path, stored), tuple(part.get_shape())

    def read(self, name: str, rows: slice | None = None) -> NDArray[np.float32]:
        path, stored = self._where[name]
        with self._open(path) as file:
            found = file.get_tensor(stored) if rows is None else file.get_slice(stored)[rows]
        values = np.array(found, np.float32)
        with np.errstate(all="ignore"):
            if not np.isfinite(values.sum()):
                raise HdccError(f"the tensor {stored} holds values that are not finite")
        return values

    @staticmethod
    def _open(path: Path) -> Any:
        try:
            return safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise HdccError(f"{path} is damaged, or is not safetensors: {error}") from None


def _weight_files(folder: Path) -> list[Path]:
    names = {path.name for path in folder.glob("model*.safetensors")}
    for index in folder.glob("model.safetensors.index*.json"):
        with suppress(KeyError):
            names = set(read_json(index)["weight_map"].values())
    if missing := sorted(name for name in names if not (folder / name).is_file()):
        raise HdccError(f"{folder} lacks {missing[0]}, which its index lists")
    if not names:
        raise HdccError(
            f"{folder} has no model.safetensors. "
            "For weights in another format, save the model again with transformers"
        )
    return [folder / name for name in sorted(names)]
