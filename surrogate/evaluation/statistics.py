"""Figures from scores, with 95% intervals from a bootstrap over articles."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .scores import Scores

RESAMPLES = 2000
PERCENTILES = (50, 90, 99, 99.9)


def summarise(scores: Scores, seed: int = 0) -> dict[str, dict[str, Any]]:
    """The figures of each row. With a single article there are no intervals."""
    measured = [values for row in scores.rows.values() for values in (row.kl, row.agrees)]
    intervals = iter(_intervals(measured, scores.groups, seed))
    return {
        name: {
            "kl": _mean(row.kl),
            "kl_interval": next(intervals),
            "kl_percentiles": {f"{p:g}": float(np.percentile(row.kl, p)) for p in PERCENTILES},
            "kl_by_position": row.kl.mean(0, dtype=np.float64).tolist(),
            "agreement": _mean(row.agrees),
            "agreement_interval": next(intervals),
            "agreed": int(row.agrees.sum()),
            "positions": row.agrees.size,
            "perplexity": _perplexity(row.nll),
            "native_perplexity": _perplexity(scores.native_nll),
            "endpoint_error": _root_ratio(row.error.sum(), row.update.sum()),
        }
        for name, row in scores.rows.items()
    }


def paired(scores: Scores, row: str, other: str, seed: int = 0) -> dict[str, Any]:
    """`row` minus `other`, differenced at each position before articles are resampled."""
    a, b = scores.rows[row], scores.rows[other]
    differences = {
        "kl": a.kl.astype(np.float64) - b.kl,
        "agreement": a.agrees.astype(np.float64) - b.agrees,
    }
    intervals = _intervals(list(differences.values()), scores.groups, seed)
    result: dict[str, Any] = {"row": row, "other": other}
    for (name, values), interval in zip(differences.items(), intervals, strict=True):
        result[name] = _mean(values)
        result[f"{name}_interval"] = interval
        result[f"{name}_crosses_zero"] = interval and interval[0] <= 0 <= interval[1]
    return result


def median_ratio(values: Sequence[float], references: Sequence[float]) -> dict[str, Any]:
    """The median of paired ratios, with the sign test's 95% interval, which needs six pairs.

    That interval assumes nothing about the noise of timings, which has long tails.
    """
    ratios, count = np.sort(np.divide(values, references)), len(values)
    tails = np.cumsum([math.comb(count, below) / 2**count for below in range(count)])
    rank = int((tails <= 0.025).sum())
    interval = [float(ratios[rank - 1]), float(ratios[-rank])] if rank else None
    return {"ratio": float(np.median(ratios)), "interval": interval}


def _intervals(
    measured: Sequence[NDArray[Any]], groups: NDArray[np.int64], seed: int
) -> list[list[float] | None]:
    """For each [passages, positions] array, the interval of its mean, from the same resamples."""
    _, articles, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return [None] * len(measured)
    totals = np.array([np.bincount(articles, m.mean(1, dtype=np.float64)) for m in measured])
    random = np.random.default_rng(seed)
    draws = (random.integers(len(sizes), size=len(sizes)) for _ in range(RESAMPLES))
    means = [totals[:, drawn].sum(1) / sizes[drawn].sum() for drawn in draws]
    return list(np.percentile(means, (2.5, 97.5), axis=0).T.tolist())


def _mean(values: NDArray[Any]) -> float:
    return float(values.mean(dtype=np.float64))


def _perplexity(nll: NDArray[np.float32]) -> float | None:
    """None if no next token is known, or if the figure is too large for a float."""
    known = nll.size and _mean(nll) < math.log(sys.float_info.max)
    return math.exp(_mean(nll)) if known else None


def _root_ratio(squares: float, reference: float) -> float | None:
    return float(np.sqrt(squares / reference)) if reference else None
