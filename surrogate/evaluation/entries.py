"""The rows of an evaluation: the given meshes, their rivals, and the controls."""

import base64
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compiler import FloatProgram
from ...compiler.graph.ops import Array
from ...runtime.errors import HdccError
from ..hosts import Host, Window
from ..patching import fingerprint
from ..patching.windows import open_mesh, place, runs
from ..text.passages import Passages
from .protocol import Protocol
from .scores import Replacement

Means = dict[Window, NDArray[np.float32]]


@dataclass(frozen=True)
class Given:
    """A mesh as the user gave it."""

    path: str | None
    program: Any
    window: Window

    @property
    def fitting(self) -> dict[str, Any]:
        """What the fit recorded."""
        return dict(self.program.provenance.get("mesh", {}).get("provenance") or {})

    @property
    def articles(self) -> set[str]:
        """The hashes of all that it was fitted or selected on."""
        return {sha for listed in self.fitting.get("articles", {}).values() for sha in listed}

    @property
    def size(self) -> int:
        """The artifact's bytes, or a floating mesh's weights as float32."""
        if isinstance(self.program, FloatProgram):
            return 4 * sum(weight.size for weight in self.program.mesh.weights.values())
        return len(self.program.data)

    @property
    def label(self) -> str:
        return Path(self.path).name if self.path else "mesh {}-{}".format(*self.window)

    def mean_update(self) -> NDArray[np.float32] | None:
        if (text := self.fitting.get("mean_update")) is None:
            return None
        data = base64.b64decode(text)
        if len(data) != 4 * self.program.width:
            raise HdccError(f"the mean update that {self.label} records has the wrong width")
        return np.frombuffer(data, "<f4")

    def describe(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "sha256": self.program.digest,
            "floating": isinstance(self.program, FloatProgram),
            "model": self.program.model,
            "blocks": list(self.window),
            "bytes": self.size,
        }


@dataclass(frozen=True)
class Entry:
    label: str
    row: list[Replacement]
    bytes_added: int = 0
    meshes: Sequence[Given] = ()


def open_set(
    meshes: Sequence[Any], blocks: Sequence[Window], protocol: Protocol, own_first: bool = False
) -> list[Given]:
    """Open meshes that run together. With `own_first`, `blocks` serves only those with none."""
    programs = [open_mesh(mesh, protocol.engine, protocol.threads) for mesh in meshes]
    recorded = [program.blocks for program in programs]
    windows = recorded if not blocks or (own_first and all(recorded)) else blocks
    if not programs or len(windows) != len(programs):
        raise HdccError(f"there are {len(programs)} meshes and {len(windows)} --blocks")
    given = []
    for mesh, program, window in zip(meshes, programs, windows, strict=True):
        path = os.fspath(mesh) if isinstance(mesh, str | os.PathLike) else None
        if window is None:
            raise HdccError(f"{path or 'a mesh'} does not record its blocks: give --blocks")
        given.append(Given(path, program, (window[0], window[1])))
    return sorted(given, key=lambda mesh: mesh.window)


def mesh_entries(
    host: Host, name: str, meshes: list[Given], against: list[list[Given]]
) -> dict[str, Entry]:
    """Refuses any set that `attach` would."""
    known = fingerprint(host.model)

    def entry(given: list[Given], role: str) -> Entry:
        programs, blocks = [mesh.program for mesh in given], [mesh.window for mesh in given]
        windows = place(
            programs,
            width=host.width,
            depth=host.depth,
            name=name,
            blocks=blocks,
            fingerprint=known,
        )
        row = [
            Replacement((run.first, run.last), partial(_through, host, run.program))
            for run in runs(windows)
        ]
        label = role + " + ".join(mesh.label for mesh in given)
        return Entry(label, row, sum(mesh.size for mesh in given), given)

    entries = {"joint": entry(meshes, "")}
    if len(meshes) > 1:
        entries |= {"alone-{}-{}".format(*m.window): entry([m], "alone: ") for m in meshes}
    for number, rivals in enumerate(against, 1):
        entries["against" if number == 1 else f"against-{number}"] = entry(rivals, "against: ")
    return entries


def control_entries(host: Host, means: Means) -> dict[str, Entry]:
    def adding(mean: Array) -> Callable[[Array], Array]:
        return lambda x: x + mean

    shifted = [Replacement(window, adding(host.array(mean))) for window, mean in means.items()]
    return {
        "mean": Entry("mean", shifted, sum(mean.nbytes for mean in means.values())),
        "skip": Entry("skip", [Replacement(window, lambda x: x) for window in means]),
        "native": Entry("native", [Replacement(window, None) for window in means]),
    }


def mean_updates(host: Host, passages: Passages, windows: Sequence[Window]) -> Means:
    """The mean of `y - x` over every position of training passages."""
    totals = {window: np.zeros(host.width) for window in windows}
    places = {place for first, last in windows for place in (first, last + 1)}
    for batch in host.batches(*passages.tokens.shape):
        states = host.trajectory(passages.tokens[batch], places)
        for (first, last), total in totals.items():
            total += host.numpy(states[last + 1] - states[first]).sum((0, 1), dtype=np.float64)
    return {w: (total / passages.tokens.size).astype(np.float32) for w, total in totals.items()}


def _through(host: Host, program: Any, x: Array) -> Array:
    return host.array(program(host.numpy(x)))
