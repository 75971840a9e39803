"""A checkpoint's tensors, read one at a time from safetensors or from torch's files."""

import zipfile
from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from ...runtime.errors import HdccError
from ..graph.ops import Singles
from .checkpoint import DERIVED
from .mlx import Quantisation
from .packings import Packed, Shape, SmallFloats, packed

FLOATS = ("F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16")
"""As safetensors names them, and as torch does."""
WRAPPERS = (
    "base_model.model.", "language_model.", "model.", "language_model.", "transformer.",
    "gpt_neox.",
)  # fmt: skip
"""What some checkpoints and adapters put in front of a tensor's name, from the outside in."""


class _Safetensors:
    def __init__(self, path: Path) -> None:
        import ml_dtypes

        # safetensors looks for this type among NumPy's own. The import also brings bfloat16.
        vars(np).setdefault("float8_e4m3fn", ml_dtypes.float8_e4m3fn)
        self._path = path
        with self._open() as file:
            self.saved_by_mlx = (file.metadata() or {}).get("format") == "mlx"
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            self.contents = {n: (p.get_dtype(), tuple(p.get_shape())) for n, p in parts.items()}

    def read(self, name: str, rows: slice | None) -> Any:
        with self._open() as file:
            return file.get_tensor(name) if rows is None else file.get_slice(name)[rows]

    def _open(self) -> Any:
        """The file is opened for each read, so that its pages do not stay in memory."""
        try:
            return safetensors.safe_open(self._path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise _damaged(self._path, "safetensors", error) from None


class _TorchFile:
    """A pickle, which torch reads without running any code that it holds."""

    saved_by_mlx = False

    def __init__(self, path: Path) -> None:
        try:
            import torch
        except ImportError:
            raise HdccError(
                f"{path} is in torch's format: run `pip install torch`, or use a copy of the model "
                "in safetensors"
            ) from None
        if torch.__version__ < "2.6":  # torch compares versions, and not strings
            raise HdccError(f"only torch 2.6 or later reads {path} safely: upgrade torch")
        try:
            mapped = zipfile.is_zipfile(path)
            self._tensors = torch.load(path, "cpu", weights_only=True, mmap=mapped)
            self.contents = {
                str(name): (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
                for name, tensor in self._tensors.items()
            }
        except Exception:  # A damaged pickle may raise anything, and torch's advice is unsafe.
            raise _damaged(path, "a file of named tensors alone", "torch refuses it") from None

    def read(self, name: str, rows: slice | None) -> Any:
        tensor = self._tensors[name].detach()
        return (tensor if rows is None else tensor[rows]).float().numpy().copy()


def _damaged(path: Path, kind: str, cause: object) -> HdccError:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return HdccError(f"{path} is a Git LFS pointer: fetch the weights with `git lfs pull`")
    return HdccError(f"{path} is damaged, or is not {kind}: {cause}")


class _Place(NamedTuple):
    file: _Safetensors | _TorchFile
    stored: str
    dtype: str


class Tensors:
    """Tensors by their names, without the `WRAPPERS`.

    A quantised matrix is read as the floating one that it stands for.
    """

    def __init__(
        self,
        paths: Iterable[Path],
        unread: Mapping[str, str],
        quantisation: Quantisation | SmallFloats | None = None,
    ) -> None:
        """`unread` says what the tensors are whose names begin with each of its keys."""
        self._where: dict[str, _Place] = {}
        self.shapes: dict[str, Shape] = {}
        self.left_out: set[str] = set()
        self.saved_by_mlx = False
        for path in paths:
            file = _TorchFile(path) if path.suffix == ".bin" else _Safetensors(path)
            self.saved_by_mlx |= file.saved_by_mlx
            for stored, (dtype, shape) in file.contents.items():
                if (name := unwrapped(stored)) in self._where:
                    raise HdccError(f"the checkpoint holds the tensor {name} twice")
                if (what := unread.get(name.partition(".")[0])) is not None:
                    self.left_out.add(what)
                elif not any(fnmatch(name, pattern) for pattern in DERIVED):
                    self._where[name], self.shapes[name] = _Place(file, stored, dtype), shape
        self.packed: dict[str, Packed] = {}
        for name, (_, stored, dtype) in self._where.items():
            if dtype not in FLOATS and (dtype, name.rpartition("_")[2]) != ("U8", "scales"):
                own = packed(name, stored, dtype, self.shapes, quantisation)
                for used in name, *own.others:
                    self.shapes.pop(used, None)
                self.packed[own.name], self.shapes[own.name] = own, own.shape

    def stored_name(self, name: str) -> str:
        return self._where[name].stored

    def read(self, name: str, rows: slice | None = None) -> Singles:
        with np.errstate(all="ignore"):
            own = self.packed.get(name)
            found = own.read(self._stored, rows) if own else self._stored(name, rows)
            values = np.require(found, np.float32, ["WRITEABLE"])
            if not np.isfinite(values.sum()):
                stored = self._where[name].stored if name in self._where else name
                raise HdccError(f"the tensor {stored} holds values that are not finite")
        return values

    def _stored(self, name: str, rows: slice | None) -> Any:
        file, stored, _ = self._where[name]
        return file.read(stored, rows)


def unwrapped(name: str) -> str:
    for wrapper in WRAPPERS:
        name = name.removeprefix(wrapper)
    return name
