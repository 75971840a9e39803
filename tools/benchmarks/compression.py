"""Regenerates the figures of docs/guide/compress.md, by running `hdcc compress` as a user does.

Each case leaves its model and its figures in the output folder, and is not run again.
"""

import html
import json
import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import jinja2
import numpy as np
import torch
import typer

from ...runtime import load
from ...surrogate import phrases
from ...surrogate.compression.request import Amounts, Request
from ...surrogate.evaluation import Replacement, paired, score, summarise
from ...surrogate.evaluation.decoding import in_host
from ...surrogate.evaluation.speed import measure_speeds
from ...surrogate.fitting import Source, Split, Store, controls, replacement, split_text
from ...surrogate.fitting.mix import Mix
from ...surrogate.fitting.moments import Moments
from ...surrogate.fitting.scanning import check_scan
from ...surrogate.fitting.store import Activations, opened_store
from ...surrogate.hosts import Window, load_host
from ...surrogate.patching import patched
from ...surrogate.text.passages import Passages
from ..cli.options.fitting import keep_freed_memory
from .quality import MEDIUM, SMALL, TOKENS, kept_json

Figures = dict[str, Any]

CHAT, DISTILLED = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
GPT2, GPT2_LADDER = "openai-community/gpt2", (1, 3, 6, 9, 12)
GHOSTED_SCAN_TOKENS, GHOSTED_FINALISTS = 1 << 15, 3
SPEED_ROUNDS = 15
REPLY_CHARACTERS = 220
MARKDOWN = str.maketrans({mark: "\\" + mark for mark in "|*_`#\\"})
MARKER = "<!-- python -m hdcc.tools.benchmarks.compression writes the rest of this page -->"


def compressed(model: str, folder: Path, *options: object) -> Figures:
    """The command's report, and what the command took."""
    words = ["compress", model, "-o", folder, "--overwrite", *options]
    began = time.monotonic()
    child = subprocess.Popen([sys.executable, "-P", "-m", "hdcc.tools", *map(str, words)])
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise typer.Exit(1)
    return json.loads((folder / "report.json").read_text()) | {  # type: ignore[no-any-return]
        "seconds": time.monotonic() - began,
        "processor_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        "threads": torch.get_num_threads(),
    }


def best_ghosted(store: Store, split: Split, length: int) -> tuple[Window, Moments, Figures]:
    """Every window on some of the training text, and then the best few on all of it."""
    host = store.host

    def validated(windows: list[Window], train: Mix) -> list[tuple[float, Window, Moments]]:
        edges = store.boundaries(train, {p for w in windows for p in (w[0], w[1] + 1)})
        captured = (Activations.between(edges, w) for w in windows)
        sums = {one.window: controls.ghosted_moments(one) for one in captured}
        rows = {str(w): [controls.ghosted_layers(host, w, sums[w])] for w in windows}
        scores = score(host, split.validation, rows, split.scored).rows
        return sorted((float(scores[str(w)].kl.mean()), w, sums[w]) for w in windows)

    first = validated(check_scan(host, length, ()), split.train.first(GHOSTED_SCAN_TOKENS))
    last = validated([window for _, window, _ in first[:GHOSTED_FINALISTS]], split.train)
    rounds = {"scanned": first, "finalists": last}
    return *last[0][1:], {name: [entry[:2] for entry in ranked] for name, ranked in rounds.items()}


def against_ghosted(folder: Path, fit_text: Path) -> Figures:
    """Ghosted Layers gets the text that the meshes had, and both are scored in one pass."""
    report, source = json.loads((folder / "report.json").read_text()), Source.read(fit_text)
    model, count = report["model"]["name"], report["settings"]["replace"]
    with opened_store(load_host(model, fast=True), None) as store:
        amounts = Amounts.of(Request(count), source, store.host, TOKENS)
        split = split_text(store, source, amounts.train, TOKENS, validation=amounts.validation)
        window, moments, choice = best_ghosted(store, split, count)
    host, positions = load_host(model, dtype="float32"), report["evaluation"]["positions"]
    rows = {
        "meshes": [replacement(host, load(folder / w["artifact"])) for w in report["windows"]],
        "ghosted": [controls.ghosted_layers(host, window, moments)],
        "skip": [Replacement(window, lambda x: x)],
    }
    passages = Passages(np.array(positions["tokens"]), np.array(positions["groups"]), [])
    scores = score(host, passages, rows, split.scored)
    return choice | {
        "blocks": window,
        "bytes": 2 * host.width**2,
        "rows": summarise(scores),
        "paired": paired(scores, "meshes", "ghosted"),
    }


def speeds(folder: Path) -> Figures:
    """As the evaluation times them, for more rounds, and in the checkpoint's own type too."""
    report = json.loads((folder / "report.json").read_text())
    programs = [load(folder / window["artifact"]) for window in report["windows"]]
    passage, found = np.array(report["evaluation"]["positions"]["tokens"][0]), {}
    for dtype in ("bfloat16", "float32"):
        host = load_host(report["model"]["name"], dtype=dtype)
        models = {"native": in_host(host)}
        models["patched"] = in_host(host, partial(patched, host.model, *programs))
        found[dtype] = measure_speeds(host, models, passage, SPEED_ROUNDS)
    return {"types": found, "rounds": SPEED_ROUNDS, "threads": torch.get_num_threads()}


def cases(output: Path, fit_text: Path, score_text: Path) -> dict[str, Callable[[], Figures]]:
    texts = "--text", fit_text, "--held-out", score_text
    many = "--held-out-passages", 128
    quoted = "--quote-text"  # the next two cases score the same tokens again
    found: dict[str, Callable[[], Figures]] = {
        "small": partial(
            compressed, SMALL, output / "small", "--replace", 4, *texts, *many, quoted
        ),
        "ghosted": partial(against_ghosted, output / "small", fit_text),
        "speed": partial(speeds, output / "small"),
        "chat": partial(compressed, CHAT, output / "chat", "--replace", 4, "--quick"),
        "distilled": partial(
            compressed, DISTILLED, output / "distilled", "--replace", 2, "--quick"
        ),
        "medium": partial(compressed, MEDIUM, output / "medium", "--replace", 2, *texts, *many),
    }
    for count in GPT2_LADDER:
        name = f"gpt2-{count}"
        found[name] = partial(
            compressed, GPT2, output / name, "--replace", count, "--quick", *texts
        )
    return found


def cell(reply: Figures) -> str:
    """The start of a reply, for a Markdown table."""
    words = textwrap.shorten(reply["text"], REPLY_CHARACTERS, placeholder=" ...")
    return (
        f"{html.escape(words, quote=False).translate(MARKDOWN)} *({phrases.reply_outcome(reply)})*"
    )


def write_page(page: Path, results: dict[str, Figures]) -> None:
    templates = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"figure": phrases.figure, "interval": phrases.interval, "cell": cell}
    template = templates.from_string((files(__package__) / "compress.md.jinja").read_text())
    ladder = [results[name] for count in GPT2_LADDER if (name := f"gpt2-{count}") in results]
    manual = page.read_text().partition(MARKER)[0]
    runs = {name: result for name, result in results.items() if "estimate" in result}
    figures = template.render(results, cases=list(results), ladder=ladder, runs=runs).strip()
    page.write_text(f"{manual}{MARKER}\n\n{figures}\n")


def main(
    fit_text: Annotated[Path, typer.Option(exists=True, help="To fit and to choose on.")],
    score_text: Annotated[Path, typer.Option(exists=True, help="To score, and nothing else.")],
    output: Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="A folder.")],
    case: Annotated[list[str] | None, typer.Option(help="Run only this. Default: all.")] = None,
    page: Annotated[Path | None, typer.Option(exists=True, help="docs/guide/compress.md")] = None,
) -> None:
    known = cases(output, fit_text, score_text)
    if unknown := set(case or ()) - known.keys():
        raise typer.BadParameter(f"no case {', '.join(unknown)}: choose from {', '.join(known)}")
    keep_freed_memory()
    output.mkdir(parents=True, exist_ok=True)
    records = {name: output / f"{name}.json" for name in known}
    for name in case or known:
        if not records[name].exists():
            kept_json(records[name], known[name]())
    if page:
        write_page(page, {n: json.loads(p.read_text()) for n, p in records.items() if p.exists()})


if __name__ == "__main__":
    typer.run(main)
