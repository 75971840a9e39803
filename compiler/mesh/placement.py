"""Which mesh goes where in a model, and whether it suits that model."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime import HdccError, load_mesh
from ...runtime.files import MANIFEST
from ..names import is_local, short_name
from .definition import Mesh
from .floating import FloatProgram
from .reader import read_mesh

MANIFEST_FORMAT = 1
"""A reader ignores the fields that it does not know, so adding one keeps this number."""
PROBE_TOKENS = [10, 11, 12, 13]
FINGERPRINT_CHANNELS = 24
SAME_MODEL_COSINE = 0.7
"""Four-bit embeddings stay above 0.99; unrelated ones scatter around zero by about 0.1."""


class Placement(NamedTuple):
    """A window of blocks, with what stands in for it."""

    first: int
    last: int
    program: Any
    """None where the blocks are deleted outright."""

    def __str__(self) -> str:
        return f"blocks {self.first}-{self.last}"


def fingerprint_from(states: NDArray[np.float32]) -> list[float]:
    """Some of the first block's input for `PROBE_TOKENS`, by which a mesh knows its model."""
    return [float(f"{value:.3g}") for value in states[0, :, :FINGERPRINT_CHANNELS].ravel().tolist()]


def same_embeddings(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two fingerprints are of one model, quantised or not."""
    lengths = np.linalg.norm(one) * np.linalg.norm(other)
    return len(one) == len(other) and bool(np.dot(one, other) >= SAME_MODEL_COSINE * lengths)


def open_mesh(mesh: Any, engine: str = "fast", threads: int = 1) -> Any:
    """A program from a path (`.npz` is a floating mesh), a `Mesh`, or the compiler's result."""
    if isinstance(mesh, str | os.PathLike):
        if Path(mesh).suffix != ".npz":
            return load_mesh(mesh, engine=engine, threads=threads)
        mesh = read_mesh(mesh)
    if isinstance(mesh, Mesh):
        return FloatProgram(mesh)
    if hasattr(mesh, "stream") and hasattr(mesh, "blocks"):
        return mesh
    if hasattr(mesh, "report"):
        return load_mesh(mesh.data, engine=engine, threads=threads)
    raise HdccError(f"expected a mesh, a program or the path of one, not {type(mesh).__name__}")


def place(
    programs: Sequence[Any],
    *,
    width: int,
    depth: int,
    name: str | None,
    blocks: tuple[int, int] | Sequence[tuple[int, int]] | None = None,
    fingerprint: Sequence[float] | None = None,
    taken: Sequence[Placement] = (),
) -> list[Placement]:
    """The programs' windows and those `taken`, in order. Refuses whatever does not fit."""
    given = [None] * len(programs) if blocks is None else np.reshape(blocks, (-1, 2)).tolist()
    if len(given) != len(programs):
        raise HdccError(f"blocks= names {len(given)} windows for {len(programs)} meshes")
    windows = list(taken)
    for program, span in zip(programs, given, strict=True):
        if not (span or program.blocks):
            raise HdccError("the mesh does not record its blocks: give blocks=(first, last)")
        first, last = span or program.blocks
        window = Placement(first, last, program)
        if program.blocks and tuple(program.blocks) != (first, last):
            fitted = Placement(program.blocks[0], program.blocks[1], program)
            raise HdccError(f"the mesh was fitted to {fitted}, not to {window}")
        _check_model(window, name, fingerprint)
        if program.width != width:
            raise HdccError(
                f"the mesh for {window} has width {program.width}, and the model has width {width}"
            )
        windows.append(window)

    windows.sort(key=lambda window: window[:2])
    for window in windows:
        if not 0 <= window.first <= window.last < depth:
            raise HdccError(f"there are no {window}: the model has blocks 0-{depth - 1}")
    for before, after in pairwise(windows):
        if after.first <= before.last:
            raise HdccError(f"{before} and {after} overlap")
    return windows


def _check_model(window: Placement, name: str | None, fingerprint: Sequence[float] | None) -> None:
    fitted = window.program.model
    provenance = window.program.provenance
    recorded = provenance.get("mesh", {}).get("provenance", {}).get("fingerprint")
    if recorded and fingerprint:
        if not same_embeddings(recorded, fingerprint):
            raise HdccError(
                f"the mesh for {window} was fitted to {fitted or 'another model'}, "
                "and this model has different embeddings"
            )
        if name and (is_local(name) or (fitted and is_local(fitted))):
            return  # People name their folders as they like.
    if fitted and name and short_name(fitted).casefold() != short_name(name).casefold():
        raise HdccError(
            f"the mesh for {window} was fitted to {fitted}, and this model is {name}. "
            "If it is a copy or a quantisation of that model, say so: "
            f"name={fitted!r} in Python, or --name on the command line"
        )


class SavedMesh(NamedTuple):
    first: int
    last: int
    floating: bool
    digest: str

    @property
    def file(self) -> str:
        return f"meshes/{self.first}-{self.last}.{'npz' if self.floating else 'hdc'}"

    def opened(self, folder: Path, engine: str = "fast", threads: int = 1) -> Placement:
        program = open_mesh(folder / self.file, engine, threads)
        if program.digest != self.digest:
            raise HdccError(f"{folder / self.file} is not the mesh that this model was saved with")
        return Placement(self.first, self.last, program)


def saved_meshes(manifest: dict[str, Any], folder: Path) -> list[SavedMesh]:
    """The meshes that a saved model's manifest lists."""
    try:
        if manifest["format"] != MANIFEST_FORMAT:
            found = manifest["format"]
            raise ValueError(f"it has format {found}, and this hdcc reads {MANIFEST_FORMAT}")
        return [
            SavedMesh(int(m["blocks"][0]), int(m["blocks"][1]), m["floating"], m["digest"])
            for m in manifest["meshes"]
        ]
    except (ValueError, LookupError, TypeError) as error:
        raise unreadable_manifest(folder, error) from error


def unreadable_manifest(folder: Path, error: Exception) -> HdccError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return HdccError(f"cannot read {folder / MANIFEST}: {cause}")
