"""A checkpoint's folder, and its tensors."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from numpy.typing import NDArray

from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ..array_files import bfloat16
from .mlx import ONLY, Quantisation, Scheme

SETTINGS = ("config.json",)
FETCHED = ("*.json", "model*.safetensors", "*.jinja", "README.md", "tokenizer.model")
DERIVED = ("*inv_freq", "*position_ids", "*.attn.bias", "*attention.bias", "*.masked_bias")
"""Tensors that old checkpoints store, and that a model computes from its settings."""
FLOATS = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class Checkpoint:
    """A model's files on this machine."""

    folder: Path
    """Holds the settings and the weights."""
    adapter: Path | None = None
    """The folder of a LoRA adapter, which is merged into the weights."""

    def identity(self) -> list[Any]:
        """JSON data that changes when any of the model's files does, for the key of a cache."""
        folders = filter(None, (self.folder, self.adapter))
        paths = sorted(path for folder in folders for path in folder.iterdir() if path.is_file())
        return [[str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns] for p in paths]

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def iterdir(self) -> Iterator[Path]:
        return self.folder.iterdir()


def find_checkpoint(model: PathLike, files: Iterable[str] = FETCHED) -> Path:
    """The folder of that name, or else the Hub's model, fetched if need be."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    if folder.exists():
        raise HdccError(f"{model} is a file: give the checkpoint's folder, or its name on the Hub")
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import HfHubHTTPError

    try:
        if files == SETTINGS:  # this way shows no bar for a file that is there already
            return Path(hf_hub_download(str(model), *SETTINGS)).parent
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


class _Place(NamedTuple):
    path: Path
    stored: str
    dtype: str


class Tensors:
    """By their names without the wrappers that some checkpoints put in front.

    A quantised matrix is read as the floating one that it stands for.
    """

    def __init__(
        self,
        folder: Path,
        wrappers: Iterable[str],
        unread: Mapping[str, str],
        quantisation: Quantisation | None,
    ) -> None:
        """`unread` says what the tensors are whose names begin with each of its keys."""
        bfloat16()
        self._where: dict[str, _Place] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.left_out: set[str] = set()
        self.saved_by_mlx = False
        for path in _weight_files(folder):
            with self._open(path) as file:
                self.saved_by_mlx |= (file.metadata() or {}).get("format") == "mlx"
                for stored in file.keys():  # noqa: SIM118  (it is no mapping)
                    part, name = file.get_slice(stored), stored
                    for wrapper in wrappers:
                        name = name.removeprefix(wrapper)
                    if name in self._where:
                        raise HdccError(f"the checkpoint holds the tensor {name} twice")
                    if (what := unread.get(name.partition(".")[0])) is not None:
                        self.left_out.add(what)
                    elif not any(fnmatch(name, p) for p in DERIVED):
                        self._where[name] = _Place(path, stored, part.get_dtype())
                        self.shapes[name] = tuple(part.get_shape())
        self.schemes = {
            name: self._scheme(name, quantisation)
            for name, place in self._where.items()
            if place.dtype not in FLOATS
        }

    def _scheme(self, name: str, quantisation: Quantisation | None) -> Scheme:
        """Of a tensor that is not floating. Its scales and its biases become part of it."""
        _, stored, dtype = self._where[name]
        if not quantisation or dtype != "U32" or not name.endswith(".weight"):
            raise HdccError(
                f"the tensor {stored} holds {dtype}, and is no matrix that config.json says is "
                f"quantised: {ONLY}"
            )
        if missing := [other for other in _scales_and_biases(name) if other not in self.shapes]:
            raise HdccError(f"the checkpoint lacks the tensor {missing[0]}")
        scheme, words = quantisation.of(stored.removesuffix(".weight")), self.shapes[name]
        columns = scheme.columns(stored, words, *map(self.shapes.pop, _scales_and_biases(name)))
        self.shapes[name] = words[0], columns
        return scheme

    def read(self, name: str, rows: slice | None = None) -> NDArray[np.float32]:
        found = self._stored(name, rows)
        with np.errstate(all="ignore"):
            if name in self.schemes:
                others = (self.read(other, rows) for other in _scales_and_biases(name))
                found = self.schemes[name].unpacked(found, *others)
            values = np.require(found, np.float32, ["WRITEABLE"])
            if not np.isfinite(values.sum()):
                stored = self._where[name].stored
                raise HdccError(f"the tensor {stored} holds values that are not finite")
        return values

    def _stored(self, name: str, rows: slice | None) -> Any:
        path, stored, _ = self._where[name]
        with self._open(path) as file:
            return file.get_tensor(stored) if rows is None else file.get_slice(stored)[rows]

    @staticmethod
    def _open(path: Path) -> Any:
        try:
            return safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise HdccError(f"{path} is damaged, or is not safetensors: {error}") from None


def _scales_and_biases(weight: str) -> list[str]:
    return [weight.removesuffix("weight") + kind for kind in ("scales", "biases")]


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
