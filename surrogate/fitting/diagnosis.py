"""Where a mesh's error lies, and what any decoder of a given rank could reach."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...compiler import FloatProgram, Mesh
from ...compiler.graph.arrays import ArrayOps
from ...compiler.graph.ops import Array
from ...runtime.errors import HdccError
from ..evaluation import Replacement, replacement
from ..hosts import Host, Window
from ..linear.gram import Floats, Gram
from ..linear.reduced_rank import token_weights
from .classic import Basis
from .judging import validate
from .recipes import check_ranks, windows_of
from .store import Activations, Store
from .texts import Split

IDENTITY_TOLERANCE = 1e-9
"""The parts of the error must add up to within this share. Float64 rounding is far smaller."""


@dataclass(frozen=True)
class ErrorSplit:
    """Sums of squares, in the units of `x`. Shards add."""

    total: float
    outside: float
    inside: float
    target: float
    """The squares of the update minus the bias, which is what the decoder should write."""
    update: float

    def __add__(self, other: "ErrorSplit") -> "ErrorSplit":
        return ErrorSplit(*np.add(list(vars(self).values()), list(vars(other).values())).tolist())

    def describe(self) -> dict[str, Any]:
        gap = abs(self.total - self.outside - self.inside) / (max(self.total, self.target) or 1.0)
        if not gap <= IDENTITY_TOLERANCE:
            raise HdccError(f"the error's parts miss its total by {gap:.3g}: a fault in hdcc")
        return vars(self) | {
            "outside_share": self.outside / self.total if self.total else None,
            "inside_share": self.inside / self.total if self.total else None,
            "endpoint_error": (self.total / self.update) ** 0.5 if self.update else None,
            "identity_gap": gap,
        }


def column_space(mesh: Mesh) -> Floats:
    """An orthonormal basis of what the decoder can write, whatever its rank, as columns."""
    decoder = mesh.weights.get("D", np.zeros((mesh.width, 1)))
    vectors, values, _ = np.linalg.svd(decoder, full_matrices=False)
    return vectors[:, values > values[0] * max(decoder.shape) * np.finfo(float).eps]


def split_error(
    mesh: Mesh, basis: Floats, x: Array, update: Array, positions: slice = slice(None)
) -> ErrorSplit:
    """`|t - Dg|^2 = |(I - P) t|^2 + |P t - Dg|^2`, with each term computed by itself."""
    x, update = x.astype(np.float64), update.astype(np.float64)
    predicted = mesh.update(ArrayOps(), x / mesh.scale)
    bias = np.zeros_like(predicted) + mesh.weights["b"]
    if "b_first" in mesh.weights:  # none of the first token's update comes from the decoder
        bias[:, 0] = predicted[:, 0]
    target = (update - bias * mesh.scale)[:, positions]
    decoded = ((predicted - bias) * mesh.scale)[:, positions]
    projected = target @ basis @ basis.T
    terms = target - decoded, target - projected, projected - decoded, target, update[:, positions]
    return ErrorSplit(*(float(np.square(term).sum()) for term in terms))


def ladder_ranks(width: int, own: int) -> list[int]:
    """Doubling ranks, the mesh's own, and the whole width."""
    doubling = [2**n for n in range(width.bit_length()) if width / 48 <= 2**n < width]
    return sorted({*doubling, own, width} - {0})


def diagnose(
    store: Store,
    split: Split,
    mesh: Mesh,
    window: Window | None = None,
    ranks: Sequence[int] = (),
    name: str | None = None,
) -> dict[str, Any]:
    """Figures are of the validation text. The ladder's bases come from the training text alone."""
    host, began = store.host, time.monotonic()
    window = windows_of(host, [mesh], window and [window], name)[0]
    host.check_window(window)
    check_ranks(host, ranks)
    basis = column_space(mesh)
    ranks = sorted(set(ranks)) or ladder_ranks(host.width, basis.shape[1])
    train, validation = (store.capture(p, window) for p in (split.train, split.validation))

    def summed(text: Activations, positions: slice) -> dict[str, Any]:
        parts = (split_error(mesh, basis, *pair, positions) for pair in text.stream())
        return sum(parts, next(parts)).describe()

    updates = Basis.of(Gram.merge(Gram.of(t, weights=token_weights(t)) for _, t in train.stream()))
    rows = {
        "mesh": [replacement(host, FloatProgram(mesh), window)],
        "skip": [Replacement(window, lambda x: x)],
        "decoder": [_oracle(host, window, mesh.weights["b"] * mesh.scale, basis)],
    }
    for rank in ranks:
        rows[str(rank)] = [_oracle(host, window, updates.mean, updates.directions[:, :rank])]
    figures = validate(host, split, rows)
    scored = slice(-split.scored, None)
    return {
        "command": "diagnose",
        "evidence": "selection",
        "model": host.describe(),
        "blocks": list(window),
        "text": split.describe(),
        "mesh": {"features": mesh.features, "sha256": mesh.digest(), **figures["mesh"]},
        "skip": figures["skip"],
        "decoder_rank": basis.shape[1],
        "error_split": {
            "validation": summed(validation, scored),
            "validation_first_token": summed(validation, slice(1)),
            "train": summed(train, scored),
        },
        "decoder_oracle": {"oracle": True, **figures["decoder"]},
        "ladder": [{"rank": rank, "oracle": True, **figures[str(rank)]} for rank in ranks],
        "activations": store.describe(),
        "seconds": time.monotonic() - began,
    }


def _oracle(host: Host, window: Window, bias: Floats, basis: Floats) -> Replacement:
    """Runs the real blocks and keeps the part of their update that `basis` spans.

    The first token is left its whole update: no basis should be spent on it.
    """

    def projected(mean: Array, directions: Array, x: Array) -> Array:
        run = host.start(np.zeros(x.shape[:2], np.int64))
        y = run.run(x, window[0], window[1] + 1)
        kept = x + mean + (y - x - mean) @ directions @ directions.T
        return host.xp.concatenate([y[:, :1], kept[:, 1:]], axis=1)

    spanning = basis if basis.size else np.zeros((len(bias), 1))
    return Replacement(window, partial(projected, host.array(bias), host.array(spanning)))
