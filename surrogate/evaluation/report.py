"""A whole evaluation, from artifacts and text to a report that JSON can hold."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, replace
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
from ..phrases import verdict_lines
from ..text.corpus import Article, Corpus
from .comparison import Comparison
from .continuations import continue_greedily
from .given import Opened, open_set, with_windows
from .held_out import ScoredText, Sources, choose_text
from .meshes import MeshComparison
from .protocol import Protocol
from .replies import reply_greedily
from .scores import Scores
from .slices import score_slices
from .speed import measure_speeds
from .statistics import RESAMPLES, paired, summarise
from .verdict import judge_gate, judge_slices
from .whole import WholeComparison, whole_models

HIDING_TOKENS = 8
"""With the public model, a position's KL tells which token is there once the tokens before it are
known. So the figures of single positions need at least this many unscored tokens ahead of them."""


def evaluate(
    model: str | Host,
    *meshes: Any,
    text: PathLike | Corpus | list[Article] | None = None,
    against: Sequence[Sequence[Any]] = (),
    protocol: Protocol | None = None,
    exclude: Sequence[PathLike] = (),
    train_text: PathLike | None = None,
    column: str | None = None,
    blocks: Sequence[Window] = (),
    name: str | None = None,
    host: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    adapter: PathLike | None = None,
) -> dict[str, Any]:
    """Measure meshes in a model against skip, the mean update and each set in `against`;
    or a whole compiled model against the native one and any others in `against`. If it has meshes,
    it is also scored with the skip, mean and linear controls in their places.

    Meshes, `blocks` and `name` are as for `attach`, and a result folder stands for its artifacts.
    The arguments from `host` on are those of `load_host`, for a model that is given by name.
    The report is described in docs/guide/compressing.md.
    """
    protocol = protocol or Protocol()
    opened = [open_set(one, protocol) for one in (meshes, *against)]
    whole, sets = whole_models(opened), []
    if not whole:
        sets = [with_windows(one, blocks, own_first=n > 0) for n, one in enumerate(opened)]
    elif blocks:
        raise HdccError("--blocks is for meshes: a whole model records its own windows")
    _check_controls(whole, protocol, train_text)
    protocol = replace(
        protocol, threads=whole[0].program.threads if whole else protocol.threads or 1
    )
    sources = Sources.read(text, train_text, exclude, column)
    if not isinstance(model, Host):
        model = load_host(
            os.fspath(model),
            host,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            revision=revision,
            adapter=adapter,
        )
    if attached(model.model):
        raise HdccError(f"{model.name} already has meshes attached: evaluate the native model")
    name = name or model.name
    if whole:
        compared = WholeComparison(model, name, whole, sources.training, protocol)
        return _report(compared, sources, protocol)
    return _report(MeshComparison(model, name, sets, sources.training, protocol), sources, protocol)


def _check_controls(whole: list[Opened], protocol: Protocol, train_text: PathLike | None) -> None:
    """Refuse the options of controls that will not be scored."""
    fitted = bool(whole and whole[0].program.meshes and protocol.controls)
    if whole and train_text and not fitted:
        raise HdccError("--train-text is for meshes' controls, and this evaluation has none")
    if protocol.train_tokens and not fitted:
        raise HdccError("--train-tokens is for the controls of a whole model with meshes")
    if not (whole or protocol.controls):
        raise HdccError("--no-controls is for a whole model: meshes are judged by their controls")


def _report(comparison: Comparison, sources: Sources, protocol: Protocol) -> dict[str, Any]:
    host = comparison.host
    text = choose_text(host, sources, comparison.seen, protocol)
    scores = comparison.score(text.passages, protocol.positions, comparison.labels)
    slices = score_slices(comparison, text, scores, protocol)
    speeds, continuations, replies = sharding.led(partial(_decode, comparison, text, protocol))
    results = summarise(scores, protocol.seed)
    for key, row in scores.rows.items():
        results[key] |= comparison.describe(key, row) | {"speed": speeds.get(key)}
    compared = combinations([key for key in results if key != "native"], 2)
    names = sources.file_names(protocol.quote_text)
    report: dict[str, Any] = {
        "verdict": judge_slices(protocol, slices),
        "gate": judge_gate(protocol, results["joint"]),
        "results": results,
        "differences": [paired(scores, row, other, protocol.seed) for row, other in compared],
        "slices": slices,
        "replies": replies,
        "continuations": continuations,
        "protocol": asdict(protocol) | {"scored": protocol.positions, "resamples": RESAMPLES},
        "model": host.describe(),
        "text": {"path": names["text"], "exclude": names["exclude"]} | text.account,
        "mean": comparison.mean and {"path": names["training"]} | comparison.mean,
        "environment": _environment(),
        "positions": _positions(text, scores, protocol),
    }
    report["verdict"] = {"summary": " ".join(verdict_lines(report))} | report["verdict"]
    return report


def _decode(comparison: Comparison, text: ScoredText, protocol: Protocol) -> tuple[Any, Any, Any]:
    """The speeds, the continuations and the replies."""
    host, running = comparison.host, comparison.running
    writers = {key: row for key, row in running.items() if key != "skip"}
    quoted = text.passages if protocol.quote_text else text.written
    beginnings = quoted.tokens[: protocol.continuations, : protocol.tokens // 2]
    return (
        measure_speeds(host, running, text.passages.tokens[0]) if protocol.speed else {},
        continue_greedily(host, writers, beginnings) if len(beginnings) else [],
        reply_greedily(host, writers, protocol),
    )


def _positions(text: ScoredText, scores: Scores, protocol: Protocol) -> dict[str, Any]:
    """Each scored position's figures, without anything that would give the user's text away."""
    public = text.given is None or protocol.quote_text
    hidden = protocol.tokens - protocol.positions >= HIDING_TOKENS
    rows = {
        key: {"kl": row.kl.tolist(), "agrees": row.agrees.tolist()}
        for key, row in scores.rows.items()
    }
    return {
        "tokens": text.passages.tokens.tolist() if public else None,
        "groups": text.passages.groups.tolist(),
        "rows": rows if public or hidden else None,
    }


def _environment() -> dict[str, Any]:
    return {
        "hdcc": version(DISTRIBUTION),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "processes": sharding.processes(),
    }
