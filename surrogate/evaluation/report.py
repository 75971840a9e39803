"""A whole evaluation, from meshes and text to a report that JSON can hold."""

import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from itertools import combinations
from typing import Any

import numpy as np

from ...runtime.errors import HdccError
from ...runtime.fast.native import DISTRIBUTION
from ...runtime.files import PathLike
from .. import sharding
from ..hosts import Host, Window, load_host
from ..patching import attached
from ..text.corpus import Article
from ..text.reading import read_articles, read_manifest
from .entries import Entry, control_entries, mesh_entries, open_set
from .generation import continue_greedily, measure_speeds, swaps
from .held_out import Texts, scored_passages, training_means
from .protocol import Protocol
from .scores import RowScores, Scores, score
from .statistics import RESAMPLES, paired, summarise


def evaluate(
    model: str | Host,
    *meshes: Any,
    text: PathLike | list[Article] | None = None,
    against: Sequence[Sequence[Any]] = (),
    protocol: Protocol | None = None,
    exclude: Sequence[PathLike] = (),
    train_text: PathLike | None = None,
    blocks: Sequence[Window] = (),
    name: str | None = None,
    host: str | None = None,
    dtype: str | None = None,
) -> dict[str, Any]:
    """Measure meshes in a model against skip, the mean update and each set in `against`.

    Meshes, `blocks` and `name` are as for `attach`. `host` and `dtype` say how to load a model
    that is given by name. The report is described in docs/guide/evaluation.md.
    """
    protocol = protocol or Protocol()
    given = open_set(meshes, blocks, protocol)
    rivals = [open_set(rival, blocks, protocol, own_first=True) for rival in against]
    path = None if text is None or isinstance(text, list) else os.fspath(text)
    texts = Texts(
        text if text is None or isinstance(text, list) else read_articles(text),
        None if train_text is None else read_articles(train_text),
        {sha for manifest in exclude for sha in read_manifest(manifest)},
    )
    loaded = model if isinstance(model, Host) else load_host(os.fspath(model), host, dtype=dtype)
    if attached(loaded.model):
        raise HdccError(f"{loaded.name} already has meshes attached: evaluate the native model")
    name = name or loaded.name

    entries = mesh_entries(loaded, name, given, rivals)
    everything = [mesh for entry in (given, *rivals) for mesh in entry]
    passages, account = scored_passages(loaded, texts, everything, protocol)
    means, mean_account = sharding.led(partial(training_means, loaded, texts, given, protocol))
    entries |= control_entries(loaded, means)
    scores = score(loaded, passages, {key: e.row for key, e in entries.items()}, protocol.positions)
    _check(entries, scores)

    models = {k: swap for k, swap in swaps(loaded, name, entries).items() if "alone" not in k}
    timing = partial(measure_speeds, loaded, models, passages.tokens[0])
    speeds = sharding.led(timing) if protocol.speed else {}
    openings = passages.tokens[: protocol.continuations, : protocol.tokens // 2]
    writers = {key: swap for key, swap in models.items() if key != "skip"}
    continuing = partial(continue_greedily, loaded, writers, openings)
    results = summarise(scores, protocol.seed)
    for key, entry in entries.items():
        results[key] |= _describe(loaded, entry, scores.rows[key]) | {"speed": speeds.get(key)}
    compared = combinations([key for key in entries if key != "native"], 2)
    return {
        "gate": _gate(protocol, results["joint"]),
        "results": results,
        "differences": [paired(scores, row, other, protocol.seed) for row, other in compared],
        "continuations": sharding.led(continuing) if len(openings) else [],
        "protocol": asdict(protocol) | {"scored": protocol.positions, "resamples": RESAMPLES},
        "model": loaded.describe(),
        "text": {"path": path, "exclude": [os.fspath(path) for path in exclude]} | account,
        "mean": {"path": train_text and os.fspath(train_text)} | mean_account,
        "environment": _environment(),
        "positions": {
            "tokens": passages.tokens.tolist(),
            "groups": passages.groups.tolist(),
            "rows": {
                key: {"kl": row.kl.tolist(), "agrees": row.agrees.tolist()}
                for key, row in scores.rows.items()
            },
        },
    }


def _check(entries: Mapping[str, Entry], scores: Scores) -> None:
    """Figures from a harness that does not reproduce the model would mean nothing."""
    for key, row in scores.rows.items():
        if not np.isfinite(row.kl).all():
            raise HdccError(
                f"the logits of {entries[key].label} are not finite: try --dtype float32"
            )
        if row.input_change[:, 0].any():
            raise HdccError(f"{entries[key].label} did not receive the native input")
    if change := scores.rows["native"].final_change.max():
        raise HdccError(f"the native control is off the model's own final states by {change:.3g}")


def _describe(host: Host, entry: Entry, scores: RowScores) -> dict[str, Any]:
    replaced = [step.window for step in entry.row if step.apply is not None]
    blocks = [index for first, last in replaced for index in range(first, last + 1)]
    return {
        "label": entry.label,
        "meshes": [mesh.describe() for mesh in entry.meshes],
        "windows": [
            {"blocks": list(step.window), "input": "altered" if change else "native"}
            | {"input_change": change}
            for step, change in zip(entry.row, scores.input_change.max(0).tolist(), strict=True)
        ],
        "final_change": float(scores.final_change.max()),
        "bytes_replaced": sum(map(host.block_bytes, blocks)),
        "bytes_added": entry.bytes_added,
    }


def _gate(protocol: Protocol, joint: dict[str, Any]) -> dict[str, Any]:
    met = {
        "kl_met": joint["kl"] <= protocol.gate_kl,
        "agreement_met": joint["agreement"] >= protocol.gate_agreement,
    }
    limits = {"kl": protocol.gate_kl, "agreement": protocol.gate_agreement}
    return limits | met | {"passed": all(met.values())}


def _environment() -> dict[str, Any]:
    return {
        "hdcc": version(DISTRIBUTION),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "processes": sharding.processes(),
    }
