"""Which mesh goes where: opening meshes, checking that they suit a model, joining neighbours."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...compiler import FloatProgram, Mesh, read_mesh
from ...runtime import Chain, load
from ...runtime.errors import HdccError
from ..hosts import Window
from ..hosts.names import is_local, short_name

PROBE_TOKENS = [10, 11, 12, 13]
FINGERPRINT_CHANNELS = 24
SAME_MODEL_COSINE = 0.7
"""Four-bit embeddings stay above 0.99; unrelated ones scatter around zero by about 0.1."""


class Anatomy(NamedTuple):
    """What the first block showed when `PROBE_TOKENS` went through it."""

    width: int
    fingerprint: list[float]
    extras: int | None = None
    """How many items follow the hidden state in a block's result, if that is a tuple."""

    @classmethod
    def of(cls, states: NDArray[np.float32], extras: int | None = None) -> "Anatomy":
        values = states[0, :, :FINGERPRINT_CHANNELS].ravel().tolist()
        return cls(states.shape[-1], [float(f"{value:.3g}") for value in values], extras)


class ProbeDone(Exception):
    """Ends a forward pass once it has shown what was wanted."""


def unsupported(model: Any, reason: str) -> HdccError:
    name = getattr(model, "model_type", type(model).__name__)
    return HdccError(f"a mesh cannot stand in for the blocks of {name}: {reason}")


class Placement(NamedTuple):
    """A window of blocks, with what stands in for it."""

    first: int
    last: int
    program: Any
    """None where the blocks are deleted outright."""

    def __str__(self) -> str:
        return f"blocks {self.first}-{self.last}"


@dataclass(frozen=True, eq=False)
class Run:
    """Adjacent windows that execute as one call, in the place of their first block."""

    windows: tuple[Placement, ...]
    first: int
    last: int
    program: Any
    key: str
    """Tells this run's state in a cache from another's."""
    idle: list[Any] = field(default_factory=list)
    """Prepared one-token calls that no thread is using."""

    def __deepcopy__(self, memo: object) -> "Run":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.windows, self.first, self.last, self.program, self.key)

    def __str__(self) -> str:
        return f"blocks {self.first}-{self.last}"

    def gradient_error(self) -> HdccError:
        kind = "floating" if isinstance(self.program, FloatProgram) else "compiled"
        return HdccError(
            f"no gradient passes through the {kind} mesh at {self}: "
            f"train only what comes after block {self.last}, or train before attaching"
        )

    def tracing_error(self, tools: str) -> HdccError:
        return HdccError(f"the mesh at {self} cannot run inside {tools}")

    def cache_error(self) -> HdccError:
        return HdccError(
            f"this cache was filled by a model without the same mesh at {self}: start a new one"
        )


def open_mesh(mesh: Any, engine: str = "fast", threads: int = 1) -> Any:
    """A program from a path (`.npz` is a floating mesh), a `Mesh`, or the compiler's result."""
    if isinstance(mesh, str | os.PathLike):
        if Path(mesh).suffix != ".npz":
            return load(mesh, engine=engine, threads=threads)
        mesh = read_mesh(mesh)
    if isinstance(mesh, Mesh):
        return FloatProgram(mesh)
    if hasattr(mesh, "stream"):
        return mesh
    if hasattr(mesh, "report"):
        return load(mesh.data, engine=engine, threads=threads)
    raise HdccError(f"expected a mesh, a program or the path of one, not {type(mesh).__name__}")


def place(
    programs: Sequence[Any],
    *,
    width: int,
    depth: int,
    name: str | None,
    blocks: Window | Sequence[Window] | None = None,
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


def runs(windows: Sequence[Placement]) -> list[Run]:
    """Windows in order, with each stretch of adjacent compiled meshes joined into one chain."""
    groups: list[list[Placement]] = []
    for window in windows:
        before = groups[-1][-1] if groups else None
        if before and before.last + 1 == window.first and _compiled(before) and _compiled(window):
            groups[-1].append(window)
        else:
            groups.append([window])
    return [
        Run(
            tuple(group),
            group[0].first,
            group[-1].last,
            Chain([w.program for w in group]) if len(group) > 1 else group[0].program,
            " ".join(f"{w.first}-{w.last}:{w.program and w.program.digest}" for w in group),
        )
        for group in groups
    ]


def _compiled(window: Placement) -> bool:
    return window.program is not None and not isinstance(window.program, FloatProgram)


def _check_model(window: Placement, name: str | None, fingerprint: Sequence[float] | None) -> None:
    fitted = window.program.model
    provenance = window.program.provenance
    recorded = provenance.get("mesh", {}).get("provenance", {}).get("fingerprint")
    if recorded and fingerprint:
        lengths = np.linalg.norm(recorded) * np.linalg.norm(fingerprint)
        if len(recorded) != len(fingerprint) or (
            np.dot(recorded, fingerprint) < SAME_MODEL_COSINE * lengths
        ):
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
            f"name={fitted!r} in Python, or --name in hdcc eval and diagnose"
        )
