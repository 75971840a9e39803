"""A mesh: its weights, what it was fitted to, and its `.npz` file."""

import hashlib
import json
import math
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.files import Kind, PathLike, replacing
from ..graph.ops import Ops, Value
from .features import FORMS


def _is_mesh(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return {"b.npy", "s.npy"} <= set(archive.namelist())


MESH = Kind("a mesh", _is_mesh)


@dataclass(frozen=True, eq=False)
class Mesh:
    features: str
    """A key of `FORMS`."""
    weights: dict[str, NDArray[np.float64]]
    """Every vector of the form is here; `b` gives the width."""
    scale: float
    model: str | None = None
    blocks: tuple[int, int] | None = None
    samples: NDArray[np.float32] | None = None
    """Real inputs, [sequences, tokens, width], to calibrate on."""
    precision: dict[str, Any] = field(default_factory=dict)
    """What the mesh was trained for: see `search.Demands`."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """JSON data that the artifact carries along."""

    @property
    def width(self) -> int:
        return len(self.weights["b"])

    @property
    def exponent(self) -> int:
        return math.frexp(self.scale)[1] - 1

    def update(self, ops: Ops, u: Value) -> Value:
        return FORMS[self.features].update(ops, self.weights, u)

    def digest(self) -> str:
        """SHA-256 of the function, however its file stored the values."""
        digest = hashlib.sha256(f"{self.features} {self.exponent}".encode())
        for key, weight in sorted(self.weights.items()):
            digest.update(f" {key} {weight.shape}".encode())
            digest.update(np.ascontiguousarray(weight + 0.0, "<f8").data)
        return digest.hexdigest()

    def record(self, digest: str) -> dict[str, Any]:
        """What an artifact says of its mesh."""
        return {"sha256": digest, "features": self.features, "provenance": self.provenance}

    def save(self, path: PathLike) -> None:
        """Write an `.npz` that NumPy and MLX both load, and that reads back exactly."""
        arrays: dict[str, Any] = {key: _smallest(weight) for key, weight in self.weights.items()}
        arrays["s"] = np.float32(self.scale)
        texts = {
            "features": self.features,
            "model": self.model,
            "precision": self.precision and json.dumps(self.precision),
            "provenance": self.provenance and json.dumps(self.provenance),
        }
        for key, text in texts.items():
            if text:
                arrays[key] = np.frombuffer(text.encode(), np.uint8)
        if self.blocks is not None:
            arrays["blocks"] = np.array(self.blocks)
        if self.samples is not None:
            arrays["samples"] = self.samples
        with replacing(path, MESH) as file:
            np.savez(file, **arrays)


def _smallest(weight: NDArray[np.float64]) -> NDArray[np.floating[Any]]:
    single = weight.astype(np.float32)
    return single if np.array_equal(single, weight) else weight
