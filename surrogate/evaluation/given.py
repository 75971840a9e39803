"""Loading the artifacts and floating meshes that an evaluation is given."""

import base64
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compiler import FloatProgram
from ...compiler.compiled import Compiled
from ...compiler.mesh.placement import open_mesh
from ...runtime import Model, load
from ...runtime.errors import HdccError
from ...runtime.files import artifacts_in
from ..hosts import Window, public_name
from .protocol import Protocol


@dataclass(frozen=True)
class Opened:
    file: str | None
    """The name of its file, without the folder. None if it was given already loaded."""
    program: Any


@dataclass(frozen=True)
class Given(Opened):
    """A mesh, with the blocks that it replaces."""

    window: Window

    @property
    def fitting(self) -> dict[str, Any]:
        """What the fit recorded."""
        return dict(self.program.provenance.get("mesh", {}).get("provenance") or {})

    @property
    def size(self) -> int:
        """The artifact's bytes, or a floating mesh's weights as float32."""
        if isinstance(self.program, FloatProgram):
            return 4 * sum(weight.size for weight in self.program.mesh.weights.values())
        return len(self.program.data)

    @property
    def label(self) -> str:
        return self.file or "mesh {}-{}".format(*self.window)

    def mean_update(self) -> NDArray[np.float32] | None:
        if "mean_update" not in self.fitting:
            return None
        return recorded_mean(self.fitting, self.program.width, self.label)

    def describe(self) -> dict[str, Any]:
        return {
            "path": self.file,
            "sha256": self.program.digest,
            "floating": isinstance(self.program, FloatProgram),
            "model": self.program.model and public_name(self.program.model),
            "blocks": list(self.window),
            "bytes": self.size,
        }


def recorded_mean(provenance: Mapping[str, Any], width: int, label: str) -> NDArray[np.float32]:
    """The mean update of a mesh's window, as its fit recorded it."""
    data = base64.b64decode(provenance["mean_update"])
    if len(data) != 4 * width:
        raise HdccError(f"the mean update that {label} records has the wrong width")
    return np.frombuffer(data, "<f4")


def open_set(sources: Sequence[Any], protocol: Protocol) -> list[Opened]:
    """Open what runs together. A result folder stands for the artifacts in it."""
    found: list[Opened] = []
    for source in sources:
        on_disk = isinstance(source, str | os.PathLike)
        for one in artifacts_in(source) if on_disk else [source]:
            found.append(Opened(Path(one).name if on_disk else None, _open(one, protocol)))
    if not found:
        raise HdccError("there is nothing to evaluate: give a mesh, an artifact or a result folder")
    return found


def _open(source: Any, protocol: Protocol) -> Any:
    if isinstance(source, Compiled):
        return load(source.data, protocol.engine, protocol.threads)
    if isinstance(source, Path) and source.suffix != ".npz":
        return load(source, protocol.engine, protocol.threads)
    return source if isinstance(source, Model) else open_mesh(source)


def with_windows(
    meshes: Sequence[Opened], blocks: Sequence[Window], own_first: bool = False
) -> list[Given]:
    """The meshes in the order of their blocks. With `own_first`, a set whose meshes all record
    their blocks ignores `blocks`.
    """
    recorded = [mesh.program.blocks for mesh in meshes]
    windows = recorded if not blocks or (own_first and all(recorded)) else blocks
    if len(windows) != len(meshes):
        raise HdccError(
            f"give --blocks once for each mesh: there are {len(meshes)} meshes "
            f"and {len(windows)} --blocks"
        )
    given = []
    for mesh, window in zip(meshes, windows, strict=True):
        if window is None:
            raise HdccError(f"{mesh.file or 'a mesh'} does not record its blocks: give --blocks")
        given.append(Given(mesh.file, mesh.program, (window[0], window[1])))
    return sorted(given, key=lambda mesh: mesh.window)
