"""The floating mesh, in float64, called like a compiled program."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...runtime.errors import InputError
from ...runtime.rows import Rows, as_rows, check_lengths
from ..graph.arrays import ArrayOps, Past
from .definition import Mesh

Floats = NDArray[np.float64]


class FloatProgram:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.width, self.scale = mesh.width, mesh.scale
        self.model, self.blocks = mesh.model, mesh.blocks
        self.digest = mesh.digest()
        self.provenance = {"mesh": mesh.record(self.digest)}

    def __call__(self, x: ArrayLike) -> Rows:
        return self._after(Past(), as_rows(x, self.width))[0]

    def stream(self) -> "FloatStream":
        return FloatStream(self)

    def advance(
        self, streams: Sequence["FloatStream"], x: ArrayLike, lengths: Sequence[int]
    ) -> Rows:
        rows = as_rows(x, self.width)
        check_lengths(rows, lengths, len(streams))
        pieces = np.split(rows, np.cumsum(lengths, dtype=int))
        results = [self._after(s.past, piece) for s, piece in zip(streams, pieces, strict=False)]
        for stream, (_, past) in zip(streams, results, strict=True):
            stream.past = past
        return np.concatenate([y for y, _ in results] or [rows], dtype=np.float32)

    def _after(self, past: Past, x: Rows) -> tuple[Rows, Past]:
        if not x.size:
            return x.astype(np.float32), past
        check_finite(x)
        ops, rows = ArrayOps(np, past), np.atleast_2d(x).astype(np.float64)
        y = rows + self.scale * self.mesh.update(ops, rows / self.scale)
        return y.astype(np.float32).reshape(x.shape), ops.after(rows.shape[-2])


@dataclass
class FloatStream:
    program: FloatProgram
    past: Past = field(default_factory=Past)

    def __call__(self, x: ArrayLike) -> Rows:
        rows = np.atleast_2d(np.asarray(x))
        return self.program.advance([self], rows, [len(rows)]).reshape(np.shape(x))

    @property
    def position(self) -> int:
        return self.past.position

    def copy(self) -> "FloatStream":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "FloatStream":
        return self.copy()


def check_finite(x: Rows) -> None:
    finite = np.isfinite(x)
    if not finite.all():
        place = np.argwhere(~finite)[0]
        names = ("sequence", "token", "channel")[-x.ndim :]
        where = ", ".join(f"{name} {at}" for name, at in zip(names, place, strict=True))
        raise InputError(f"the input at {where} is {x[tuple(place)]}; it must be finite")
