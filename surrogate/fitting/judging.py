"""Scoring candidate meshes on the validation text, and choosing the one to keep."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...compiler import Compiled, FloatProgram, Mesh, compile_mesh
from ...runtime import HdccError, load
from ..evaluation import Scores, paired, replacement, score, summarise
from ..evaluation.given import recorded_mean
from ..evaluation.scores import Rows
from ..hosts import Host, Window
from ..linear.window_stats import with_weights
from .store import Store
from .texts import Split

FIGURES = ("kl", "kl_interval", "agreement", "agreement_interval", "endpoint_error")


@dataclass(frozen=True)
class Fitted:
    mesh: Mesh
    """Whichever has the least validation KL: a candidate, or one of `control_meshes`."""
    compiled: Compiled | None
    """The compiled mesh, or None if it does not compile. The report then says why."""
    candidates: dict[str, Mesh]
    report: dict[str, Any]


def validate(host: Host, split: Split, rows: Rows) -> dict[str, dict[str, Any]]:
    """Each row's main figures on the validation text."""
    return figures_of(score(host, split.validation, rows, split.scored), split.seed)


def figures_of(scores: Scores, seed: int) -> dict[str, dict[str, Any]]:
    summary = summarise(scores, seed)
    return {name: {key: row[key] for key in FIGURES} for name, row in summary.items()}


def control_meshes(fitted: Mesh) -> dict[str, Mesh]:
    """Skipping the window and adding its mean update, as meshes with the record of `fitted`."""
    mean = recorded_mean(fitted.provenance, fitted.width, "the mesh") / fitted.scale
    budget = fitted.precision.get("budget")
    blank = replace(fitted, precision={"budget": budget} if budget else {})
    return {
        "skip": with_weights(blank, "bias", b=np.zeros_like(mean)),
        "mean": with_weights(blank, "bias", b=mean),
    }


def least_kl(figures: Mapping[str, Mapping[str, Any]], names: Iterable[str]) -> str:
    """The first name with the least KL. A KL below zero counts as zero, and a NaN loses."""
    return min(names, key=lambda name: max(np.nan_to_num(figures[name]["kl"], nan=np.inf), 0))


def judge(
    store: Store,
    split: Split,
    window: Window,
    candidates: dict[str, Mesh],
    reports: dict[str, dict[str, Any]],
    upstream: Sequence[Any],
    began: float,
) -> Fitted:
    """Compile the candidates and the controls, and keep whichever has the least validation KL."""
    host, before = store.host, [replacement(store.host, program) for program in upstream]
    controls = control_meshes(next(iter(candidates.values())))
    meshes, rows = candidates | controls, {}
    compiled: dict[str, Compiled] = {}
    described = {name: reports.get(name, {}) | _describe(mesh) for name, mesh in meshes.items()}
    for name, mesh in meshes.items():
        try:
            compiled[name] = compile_mesh(mesh)
        except HdccError as error:
            described[name] |= {"bytes": None, "compile_error": str(error)}
        else:
            described[name] |= {"bytes": len(compiled[name].data), "compile_error": None}
        program = load(compiled[name].data) if name in compiled else FloatProgram(mesh)
        rows[name] = [*before, replacement(host, program, window)]
    scores = score(host, split.validation, rows, split.scored)
    figures = figures_of(scores, split.seed)
    best = least_kl(figures, [name for name in candidates if name in compiled] or candidates)
    # Skipping wins a tie. The mean update does not, since a "bias" candidate may be that very mesh.
    chosen = least_kl(figures, [n for n in ("skip", best, "mean") if n == best or n in compiled])
    report = {
        "command": "fit",
        "evidence": "selection",
        "model": host.describe(),
        "blocks": list(window),
        "text": split.describe(),
        "skip": figures["skip"],
        "mean": figures["mean"],
        "compared": len(candidates),
        "best_fit": best,
        "chosen": chosen,
        "control_kept": chosen if chosen in controls else None,
        "candidates": {n: described[n] | {"validation": figures[n]} for n in [*candidates, chosen]},
        "differences": [paired(scores, best, n, split.seed) for n in meshes if n != best],
        "activations": store.describe(),
        "seconds": time.monotonic() - began,
    }
    return Fitted(meshes[chosen], compiled.get(chosen), candidates, report)


def _describe(mesh: Mesh) -> dict[str, Any]:
    return {
        "features": mesh.features,
        "shapes": {key: list(w.shape) for key, w in mesh.weights.items() if w.ndim == 2},
        "parameters": sum(weight.size for weight in mesh.weights.values()),
        "weight_bits": mesh.precision.get("weight_bits"),
        "budget": mesh.precision.get("budget"),
        "sha256": mesh.digest(),
    }
