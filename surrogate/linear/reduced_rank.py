"""Reduced-rank regression on normalised input: the quick fit, and the default fit's start."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...compiler import Mesh
from ...compiler.mesh.regression import ReducedRank
from .gram import Floats, Gram, floored, partitioned
from .window_stats import Chunks, WindowStats, token_sizes, with_weights

LEAST_SPREAD = 1e-3
"""A normalised channel that varies less holds only rounding, which a regression must not magnify.
"""
HUGE = 3.0
"""An update counts as no more than this many times the median size."""


def token_weights(update: Any) -> Floats:
    """Each token's weight in a squared error. The first token gets 0, as it has a bias of its own,
    and huge updates are weighted down.
    """
    sizes = np.maximum(token_sizes(update), 1e-30)
    weights = np.minimum(1, HUGE * np.median(sizes[:, 1:]) / sizes) ** 2
    weights[:, 0] = 0
    return np.asarray(weights)


def regression_gram(chunks: Chunks) -> Gram:
    """The weighted Gram matrix of the RMS-normalised input and the update, side by side."""
    return Gram.merge(
        Gram.of(x / floored(token_sizes(x), 1e-9)[..., None], t, weights=token_weights(t))
        for x, t in chunks
    )


@dataclass(frozen=True)
class Regression:
    """The best linear map, as directions ordered by how much error each removes."""

    mean_input: Floats
    mean_update: Floats
    input_spreads: Floats
    metric: Floats
    """A symmetric matrix that weighs errors. Predicting just the mean has a mean square of 1."""
    encoder: Floats
    decoder: Floats

    @classmethod
    def solve(cls, gram: Gram, metric: Floats | None = None) -> "Regression":
        """Least squares of `error @ metric`."""
        covariance, d = gram.covariance, len(gram.mean) // 2
        metric = np.eye(d) if metric is None else metric
        metric = metric / (np.sqrt(abs(np.vdot(metric @ covariance[d:, d:], metric)) / d) or 1.0)
        spreads = np.maximum(
            floored(np.sqrt(np.abs(covariance.diagonal()[:d])), 1e-2), LEAST_SPREAD
        )
        inputs, crossed = partitioned(covariance, d)
        best = ReducedRank.solve(inputs, crossed @ metric, spreads**2 * 0.25 * d / gram.weight)
        # The two factors share each direction's size, which leaves coordinates near 1.
        sizes = floored(best.gains**0.25, 0.05) / 0.7
        encoder = best.readers / sizes[:, None]
        decoder = np.linalg.solve(metric, best.directions * sizes).astype(float)
        return cls(gram.mean[:d], gram.mean[d:], spreads, metric, encoder, decoder)

    def mesh(self, blank: Mesh, stats: WindowStats, rank: int) -> Mesh:
        return with_weights(
            blank,
            "normalised",
            E=self.encoder[:rank],
            c=self.encoder[:rank] @ self.mean_input,
            D=self.decoder[:, :rank] / blank.scale,
            b=self.mean_update / blank.scale,
            b_first=stats.mean_first_update / blank.scale,
        )
