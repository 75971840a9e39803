"""Runs the floating mesh on sample inputs, and notes what each affine map is given."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...runtime.rows import Rows, to_q24
from ..graph.arrays import ArrayOps
from ..graph.ops import Array
from ..quantise.outliers import floored, ordinary_rows
from .definition import Mesh
from .floating import Floats

MAX_TOKENS = 4096
"""At most so many tokens of the given inputs are used."""
MIN_TOKENS = 16
"""With fewer tokens, nothing is calibrated."""


@dataclass(eq=False)
class Affine:
    """One affine map of the mesh. `seen` is None without calibration."""

    name: str
    weight: Floats
    seen: Floats | None
    ordinary: NDArray[np.bool_] | None = None
    """Which of the rows `seen` are neither a first token nor massive."""
    influence: Floats | None = None
    """How much each output matters, where the next affine map takes them as they are."""

    @cached_property
    def column_sizes(self) -> Floats:
        return floored(np.sqrt(np.einsum("rc,rc->c", self.weight, self.weight)))

    @cached_property
    def centre(self) -> Floats:
        if self.seen is None:
            return np.zeros(self.weight.shape[1])
        return np.asarray(self.seen[self.ordinary].mean(axis=0))

    @cached_property
    def spread(self) -> Floats:
        """Each channel's usual distance from its centre."""
        if self.seen is None:
            return np.ones(self.weight.shape[1])
        return floored(self.seen[self.ordinary].std(axis=0))

    @cached_property
    def peaks(self) -> Floats:
        """Each channel's greatest distance from its centre, massive tokens included."""
        return self.spread if self.seen is None else np.abs(self.seen - self.centre).max(axis=0)


class _Recorder(ArrayOps):
    def __init__(self, chosen: NDArray[np.bool_] | None) -> None:
        super().__init__()
        self.affines: dict[str, Affine] = {}
        self._chosen = chosen
        self._latest: tuple[Array, Affine] | None = None

    def affine(
        self, name: str, x: Array, weight: Array, bias: Array, first_bias: Array | None = None
    ) -> Array:
        noted = self.affines[name] = Affine(name, np.ascontiguousarray(weight), None)
        if self._chosen is not None:
            noted.seen = x[self._chosen]
            noted.ordinary = ordinary_rows(noted.seen, np.nonzero(self._chosen)[1])
        if self._latest and self._latest[0] is x:
            self._latest[1].influence = noted.column_sizes
        y = super().affine(name, x, weight, bias, first_bias)
        self._latest = y, noted
        return y

    def clip(self, x: Array) -> Array:
        return self._follow(x, super().clip(x))

    def zero_first(self, x: Array) -> Array:
        return self._follow(x, super().zero_first(x))

    def _follow(self, x: Array, y: Array) -> Array:
        if self._latest and self._latest[0] is x:
            self._latest = y, self._latest[1]
        return y


@dataclass(frozen=True)
class Sample:
    """Inputs with their floating updates, divided into tokens to calibrate on and to measure on."""

    x: Rows
    u: NDArray[np.int64]
    update: Floats
    measured: NDArray[np.bool_]
    affines: dict[str, Affine]
    calibrated_tokens: int
    description: str


def observe(mesh: Mesh, inputs: Rows | None) -> Sample:
    """`inputs` is finite, [sequences, tokens, width]. Without any, the sample is synthetic."""
    x = _synthetic(mesh) if inputs is None else _subset(inputs)
    sequences, tokens = x.shape[:2]
    chosen = np.zeros((sequences, tokens), bool)
    if inputs is None:
        measured, description = ~chosen, f"{chosen.size} synthetic Gaussian tokens"
    elif chosen.size < MIN_TOKENS:
        measured, description = ~chosen, f"the {chosen.size} given tokens, too few to calibrate on"
    elif sequences > 1:
        chosen[::2] = True
        measured = ~chosen
        description = f"{measured.sum()} given tokens, in sequences that were not calibrated on"
    else:
        chosen[:, : tokens // 2] = True
        measured = ~chosen
        description = f"{measured.sum()} given tokens that were not calibrated on, and the first"
        measured[:, 0] = True
    recorder = _Recorder(chosen if chosen.any() else None)
    update = mesh.update(recorder, x.astype(np.float64) / mesh.scale)
    kept = measured.any(axis=1)
    x, u = x[kept], to_q24(x[kept], mesh.exponent)
    return Sample(
        x, u, update[kept], measured[kept], recorder.affines, int(chosen.sum()), description
    )


def _subset(inputs: Rows) -> Rows:
    sequences, tokens = inputs.shape[:2]
    tokens = min(tokens, MAX_TOKENS // min(sequences, 4))
    picked = np.linspace(0, sequences - 1, min(sequences, MAX_TOKENS // tokens)).astype(int)
    return inputs[picked, :tokens].astype(np.float32)


def _synthetic(mesh: Mesh) -> Rows:
    """Gaussian rows, of the size that gives the first affine map outputs near 1."""
    recorder = _Recorder(None)
    mesh.update(recorder, np.zeros((1, mesh.width)))
    first = next(iter(recorder.affines.values()), None)
    gain = np.median(np.linalg.norm(first.weight, axis=1)) if first else 1.0
    size = mesh.scale / np.clip(gain, 1 / 8, 1024)
    return np.random.default_rng(0).normal(0, size, (2, 32, mesh.width)).astype(np.float32)
