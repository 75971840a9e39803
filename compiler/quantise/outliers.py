"""Keeps a few massive activations, or a few dead channels, from deciding a statistic."""

import numpy as np
from numpy.typing import NDArray

from ..graph.ops import Array, Doubles, Singles
from ..graph.products import cached_bands

MASSIVE = 6.0
"""A token is massive if it is this many times as far from the median token as most are."""


def ordinary_rows(rows: Array, positions: NDArray[np.intp], every: int = 1) -> NDArray[np.bool_]:
    """Which rows are neither a first token nor massive. The median is of one row in `every`."""
    later = positions > 0 if positions.any() else positions == 0
    median = np.median(rows[np.flatnonzero(later)[::every]], axis=0)
    distances = np.hstack(
        [np.linalg.norm(rows[own] - median, axis=1) for own in cached_bands(rows)]
    )
    return np.asarray(later & (distances <= MASSIVE * np.median(distances[later])))


def ordinary_tokens(x: Singles) -> NDArray[np.bool_]:
    """`ordinary_rows` for [passages, tokens, channels], with the passages laid end to end."""
    positions = np.tile(np.arange(x.shape[1]), len(x))
    return ordinary_rows(x.reshape(-1, x.shape[2]), positions, len(positions) // 100 + 1)


def floored(sizes: Doubles) -> Doubles:
    """A few tokens can make a channel look dead, so none is trusted to be far below the median."""
    alive = sizes[sizes > 0]
    return np.maximum(sizes, np.median(alive) / 8) if alive.size else np.ones_like(sizes)


def squared_norms(rows: Singles) -> Singles:
    """Along the last axis. They are never zero, so that they can be divided by."""
    return np.asarray(np.einsum("...c,...c->...", rows, rows) + np.float32(1e-30))


def evened(rows: Singles) -> Singles:
    """Rescale the rows to more equal norms, keeping the sum of their squares."""
    squares = squared_norms(rows)
    norms = np.sqrt(squares)
    return np.asarray(rows * np.sqrt(norms * (squares.sum() / norms.sum()) / squares)[:, None])
