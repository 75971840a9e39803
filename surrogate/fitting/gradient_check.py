"""Checks a gradient against finite differences, before any training trusts it."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from ...compiler.graph.ops import Array
from ...runtime.errors import HdccError
from ..hosts import Host
from .descent import norm_of
from .learner import Latent

TOLERANCE = 0.15
CHANGES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
"""Step sizes, as the share of the loss that the gradient says they change. Small ones drown in
the rounding of a low-precision model and large ones leave the linear region, hence a sweep."""


class GradientError(HdccError):
    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        ratios = ", ".join(
            "none" if entry["ratio"] is None else f"{entry['ratio']:.2f}"
            for entry in record["sweep"]
        )
        found = (
            f"over rising step sizes they are {ratios} of it"
            if ratios
            else "it is zero or not finite"
        )
        super().__init__(
            f"no two adjacent finite differences are within {TOLERANCE:.0%} of the gradient: "
            f"{found}. Nothing was trained on it; try --dtype float32"
        )


def check_gradient(host: Host, loss: Callable[[Latent], Array], latent: Latent) -> dict[str, Any]:
    """Central differences along the gradient. Returns the sweep, or raises an error that has it."""
    value, gradients = host.gradient(loss, latent)
    norm = norm_of(host, gradients)
    usable = 0 < norm < math.inf and 0 < abs(value) < math.inf

    def moved(size: float) -> float:
        there = {key: latent[key] + gradients[key] * (size / norm) for key in latent}
        return float(host.numpy(loss(there)))

    sweep: list[dict[str, Any]] = []
    for change in CHANGES if usable else ():
        size = change * abs(value) / norm
        ratio = (moved(size) - moved(-size)) / (2 * size * norm)
        finite = ratio if math.isfinite(ratio) else None
        sweep.append({"step_size": size, "ratio": finite, "agrees": abs(ratio - 1) <= TOLERANCE})
    passed = any(a["agrees"] and b["agrees"] for a, b in pairwise(sweep))
    record = {"passed": passed, "gradient_norm": norm if usable else None, "sweep": sweep}
    if not passed:
        raise GradientError(record)
    return record
