"""Ranking every window of one length by what replacing it does to the model's output."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...compiler import FloatProgram, Mesh
from ...compiler.progress import track
from ...runtime.errors import HdccError
from .. import sharding
from ..evaluation import Replacement, paired, replacement, score
from ..hosts import Host, Window
from ..linear.quick_fit import QuickFit
from .endpoints import endpoint_squares
from .judging import figures_of
from .recipes import check_ranks
from .store import Activations, Store
from .texts import Split

VALIDATION_TOKENS = 2048


@dataclass(frozen=True)
class Scanned:
    meshes: dict[Window, dict[str, Mesh]]
    """Each window's quick fits, named `mean`, and `rank-R` for each rank."""
    report: dict[str, Any]


def default_rank(width: int) -> int:
    return max(1, min(128, width // 4))


def quick_fits(train: Activations, ranks: Sequence[int]) -> dict[str, Mesh]:
    """The mean update, and reduced-rank regressions with a bias for the first token."""
    fit = sharding.total(QuickFit.of(part.stream()) for part in train.shares())
    return {"mean": fit.mean()} | {f"rank-{rank}": fit.linear(rank) for rank in ranks}


def scan(store: Store, split: Split, length: int = 2, ranks: Sequence[int] = ()) -> Scanned:
    """Windows in order of the validation KL of their best quick fit."""
    host, began = store.host, time.monotonic()
    windows = check_scan(host, length, ranks)
    ranks = sorted(set(ranks)) or [default_rank(host.width)]
    edges = store.boundaries(split.train, {p for w in windows for p in (w[0], w[1] + 1)})
    meshes, errors, rows = {}, {}, {}
    for window in track(windows, "Fitting windows"):
        train = Activations.between(edges, window)
        meshes[window] = quick_fits(train, ranks)
        rows[_row(window, "skip")] = [Replacement(window, lambda x: x)]
        for name, mesh in meshes[window].items():
            rows[_row(window, name)] = [replacement(host, FloatProgram(mesh), window)]
            parts = (endpoint_squares(mesh, part, split.scored) for part in train.shares())
            error, update = sharding.total(parts)
            errors[window, name] = float(np.sqrt(error / update)) if update else None
    scores = score(host, split.validation, rows, split.scored)
    figures = figures_of(scores, split.seed)

    def entry(window: Window) -> dict[str, Any]:
        rows: dict[str, dict[str, Any]] = {
            name: figures[_row(window, name)]
            | {"train_endpoint_error": errors.get((window, name), 1.0)}
            for name in ("skip", *meshes[window])
        }
        best = min((f"rank-{rank}" for rank in ranks), key=lambda name: rows[name]["kl"])
        return {"blocks": list(window), "kl": rows[best]["kl"], "best": best, "rows": rows}

    def row_of(entry: dict[str, Any], name: str | None = None) -> str:
        return _row(entry["blocks"], name or entry["best"])

    ranked = sorted(map(entry, windows), key=lambda e: np.nan_to_num(e["kl"], nan=np.inf))
    for one in ranked:
        one["minus_skip"] = paired(scores, row_of(one), row_of(one, "skip"), split.seed)
        one["minus_first"] = paired(scores, row_of(one), row_of(ranked[0]), split.seed)
    report = {
        "command": "scan",
        "evidence": "selection",
        "model": host.describe(),
        "text": split.describe(),
        "length": length,
        "ranks": ranks,
        "compared": len(windows) * len(ranks),
        "windows": ranked,
        "activations": store.describe(),
        "seconds": time.monotonic() - began,
    }
    return Scanned(meshes, report)


def check_scan(host: Host, length: int, ranks: Sequence[int]) -> list[Window]:
    """The windows of a scan that makes sense."""
    if not 1 <= length <= host.depth:
        raise HdccError(f"{host.name} has {host.depth} blocks, so no window of {length}")
    check_ranks(host, ranks)
    return [(first, first + length - 1) for first in range(host.depth - length + 1)]


def _row(window: Window, name: str) -> str:
    return f"{window[0]}-{window[1]} {name}"
