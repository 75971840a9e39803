"""Scoring candidate meshes on the validation text, and choosing the one to keep."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...compiler import Compiled, FloatProgram, Mesh, compile_mesh
from ...runtime import HdccError, load
from ..evaluation import Replacement, replacement, score, summarise
from ..evaluation.scores import Rows
from ..hosts import Host, Window
from .store import Store
from .texts import Split

FIGURES = ("kl", "kl_interval", "agreement", "endpoint_error")


@dataclass(frozen=True)
class Fitted:
    mesh: Mesh
    """The candidate with the least validation KL."""
    compiled: Compiled | None
    """None if it does not compile: the report says why."""
    candidates: dict[str, Mesh]
    report: dict[str, Any]


def validate(host: Host, split: Split, rows: Rows) -> dict[str, dict[str, Any]]:
    """Each row's main figures on the validation text."""
    scores = summarise(score(host, split.validation, rows, split.scored), split.seed)
    return {name: {key: row[key] for key in FIGURES} for name, row in scores.items()}


def judge(
    store: Store,
    split: Split,
    window: Window,
    meshes: dict[str, Mesh],
    reports: dict[str, dict[str, Any]],
    upstream: Sequence[Any],
    began: float,
) -> Fitted:
    """Compile the candidates, score them on the validation text beside skipping, and pick one."""
    host, before = store.host, [replacement(store.host, program) for program in upstream]
    rows = {"skip": [*before, Replacement(window, lambda x: x)]}
    compiled: dict[str, Compiled] = {}
    for name, mesh in meshes.items():
        reports[name] |= {
            "features": mesh.features,
            "shapes": {key: list(w.shape) for key, w in mesh.weights.items() if w.ndim == 2},
            "parameters": sum(weight.size for weight in mesh.weights.values()),
            "weight_bits": mesh.precision.get("weight_bits"),
            "budget": mesh.precision.get("budget"),
            "sha256": mesh.digest(),
        }
        try:
            compiled[name] = compile_mesh(mesh)
        except HdccError as error:
            reports[name] |= {"bytes": None, "compile_error": str(error)}
        else:
            reports[name] |= {"bytes": len(compiled[name].data), "compile_error": None}
        program = load(compiled[name].data) if name in compiled else FloatProgram(mesh)
        rows[name] = [*before, replacement(host, program, window)]
    figures = validate(host, split, rows)
    best = min(compiled or meshes, key=lambda name: figures[name]["kl"])
    report = {
        "command": "fit",
        "evidence": "selection",
        "model": host.describe(),
        "blocks": list(window),
        "text": split.describe(),
        "skip": figures["skip"],
        "compared": len(meshes),
        "chosen": best,
        "candidates": {name: reports[name] | {"validation": figures[name]} for name in meshes},
        "activations": store.describe(),
        "seconds": time.monotonic() - began,
    }
    return Fitted(meshes[best], compiled.get(best), meshes, report)
