"""What every fit first learns of a window: its mean update, and the scale of its input."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...compiler import Mesh
from ...compiler.graph.ops import Singles
from .gram import Floats

Chunks = Iterable[tuple[Singles, Singles]]
"""A window's input and its update, each [passages, tokens, width], for some passages at a time."""


@dataclass(frozen=True)
class WindowStats:
    """Sums over passages, for the mean update and the scale. Those of several processes add up."""

    passages: int
    tokens: int
    update: Floats
    first_update: Floats
    log_size: float
    """The sum of log2 of each input's RMS. In logarithms, huge tokens do not decide the scale."""

    @classmethod
    def of(cls, chunks: Chunks) -> "WindowStats":
        parts = (
            cls(
                len(x),
                len(x) * x.shape[1],
                update.sum((0, 1), dtype=np.float64),
                update[:, 0].sum(0, dtype=np.float64),
                _log_size(token_sizes(x)),
            )
            for x, update in chunks
        )
        return sum(parts, next(parts))

    def __add__(self, other: "WindowStats") -> "WindowStats":
        return WindowStats(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def mean_update(self) -> Floats:
        return self.update / self.tokens

    @property
    def mean_first_update(self) -> Floats:
        return self.first_update / self.passages

    @property
    def scale(self) -> float:
        """A power of two, about four times the usual size of a channel."""
        return math.ldexp(4, round(self.log_size / self.tokens))

    def mean_mesh(self) -> Mesh:
        """The bias-only mesh."""
        empty = Mesh("bias", {}, self.scale, provenance={"articles": {}})
        return with_weights(empty, "bias", b=self.mean_update / self.scale)


def token_sizes(states: Any) -> Floats:
    """Each token's root mean square."""
    return np.asarray(np.sqrt(np.einsum("...c,...c", states, states) / states.shape[-1]), float)


def _log_size(sizes: Floats) -> float:
    """A token that is all zeros says nothing of the scale, and counts as 1."""
    return float(np.log2(np.maximum(sizes[sizes > 0], 2.0**-40)).sum())


def with_weights(mesh: Mesh, features: str, **weights: Any) -> Mesh:
    """Weights are rounded to float32, which halves the file."""
    rounded = {
        key: np.asarray(w, np.float32).astype(float, order="C") for key, w in weights.items()
    }
    return replace(mesh, features=features, weights=rounded)
