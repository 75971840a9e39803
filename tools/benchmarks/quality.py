"""The default fit against the published block replacements: the tables of docs/results/quality.md.

Every method is fitted on the same training articles, and every choice is made on validation
articles of the same corpus. Only then is the other corpus scored, with the model in float32.
Meshes and results are kept in the output folder, so a run that stopped carries on.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from time import process_time
from typing import Annotated, Any

import typer

from ...compiler import FloatProgram, Mesh, compile_mesh, read_mesh
from ...runtime import load
from ...runtime.files import replacing
from ...surrogate.evaluation import Replacement, paired, score, summarise
from ...surrogate.fitting import (
    Recipe,
    Source,
    Split,
    Store,
    Training,
    controls,
    fit,
    replacement,
    split_text,
)
from ...surrogate.fitting.mix import Mix
from ...surrogate.hosts import Host, Window, load_host
from ...surrogate.text.corpus import corpus_digest, leave_out
from ...surrogate.text.passages import Passages, draw_passages
from ...surrogate.text.reading import read_articles
from ..cli.options.fitting import keep_freed_memory
from ..cli.terminal import JsonOption, print_json, say

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"
TOKENS = 64
BIAS_RATES, BIAS_STEPS = (0.02, 0.1), 96
GHOSTED, MESH, FLOATING = "Ghosted Layers", "default fit", "default fit, floating"
GHOSTED_ON_MIX = "Ghosted Layers, on the default fit's text"


@dataclass(frozen=True)
class Case:
    model: str
    window: Window
    every_control: bool = False
    long_context: int = 0


CASES = {
    "main": Case(SMALL, (14, 15), long_context=1024),
    "controls": Case(SMALL, (14, 15), every_control=True),
    "first-token": Case(SMALL, (10, 11)),
    "late": Case(SMALL, (22, 23)),
    "gpt2": Case("openai-community/gpt2", (5, 6)),
    "360m": Case(MEDIUM, (14, 15)),
}


def kept_json(path: Path, data: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(data, indent=2).encode())


def kept_fit(
    store: Store, split: Split, window: Window, recipe: Recipe, path: Path
) -> tuple[Mesh, dict[str, Any]]:
    """The mesh at `path` and its report, fitted first if they are not there."""
    record = path.with_suffix(".json")
    if not record.exists():
        began = process_time()
        fitted = fit(store, split, window, recipe)
        fitted.mesh.save(path)
        kept_json(record, fitted.report | {"processor_seconds": process_time() - began})
    return read_mesh(path), json.loads(record.read_text())


def validation_kl(fitted: tuple[Mesh, dict[str, Any]]) -> float:
    return float(fitted[1]["candidates"][fitted[1]["chosen"]]["validation"]["kl"])


def compared(
    host: Host, text: Path, split: Split, rows: dict[str, Replacement], count: int, tokens: int
) -> dict[str, Any]:
    """Each row's figures on held-out passages, and the default fit's paired lead over it."""
    articles = leave_out(read_articles(text), {*split.train.articles, *split.validation.articles})
    passages = draw_passages(host, articles, count, tokens, split.seed)
    scores = score(host, passages, {name: [step] for name, step in rows.items()}, tokens // 2)
    figures = summarise(scores)
    for name in rows.keys() - {MESH}:
        figures[name]["paired"] = paired(scores, MESH, name)
    return {"passages": len(passages), "tokens": tokens, "rows": figures}


def run_case(
    case: Case, fit_text: Path, score_text: Path, stem: Path, effort: float, passages: int
) -> dict[str, Any]:
    window, recipe = case.window, Recipe(effort=effort)
    store = Store(load_host(case.model, fast=True), stem.parent / "activations")
    source, count, began = Source.read(fit_text), recipe.wanted_tokens() // TOKENS, process_time()
    split = split_text(store, source, count, TOKENS)
    text_seconds = process_time() - began

    def fitted(name: str, recipe: Recipe) -> tuple[Mesh, dict[str, Any]]:
        return kept_fit(store, split, window, recipe, stem.with_name(f"{stem.name}-{name}.npz"))

    fits = {MESH: fitted("gated", recipe)}
    # The published methods do best on passages like those scored: short, and with no blend.
    plain = draw_passages(store.host, split.drawn_articles("train"), count, TOKENS)
    texts: dict[str, Passages | Mix] = {GHOSTED: plain, GHOSTED_ON_MIX: split.train}
    ghosted = {
        name: controls.ghosted_moments(store.capture(t, window)) for name, t in texts.items()
    }
    if case.every_control:
        fits["linear mesh"] = fitted("normalised", Recipe(["normalised"], effort=effort))
        biases = [
            Recipe(["bias"], steps=BIAS_STEPS, training=Training(rate=rate, endpoint_weight=0))
            for rate in BIAS_RATES
        ]
        tried = [fitted(f"bias-{number}", bias) for number, bias in enumerate(biases)]
        fits["trained bias"] = min(tried, key=validation_kl)
        replace_me = controls.replace_me_moments(store, plain, window)

    host = load_host(case.model, dtype="float32")
    programs = {name: load(compile_mesh(mesh).data) for name, (mesh, _) in fits.items()}
    rows = {
        "skip": Replacement(window, lambda x: x),
        **{name: controls.ghosted_layers(host, window, sums) for name, sums in ghosted.items()},
        FLOATING: replacement(host, FloatProgram(fits[MESH][0])),
        **{name: replacement(host, program) for name, program in programs.items()},
    }
    if case.every_control:
        rows["ReplaceMe"] = controls.replace_me(host, window, replace_me)
    sizes = {name: len(program.data) for name, program in programs.items()}
    results = [compared(host, score_text, split, rows, passages, TOKENS)]
    if case.long_context:
        few = {name: rows[name] for name in ("skip", *ghosted, MESH)}
        count = max(2, passages * TOKENS // case.long_context)
        results.append(compared(host, score_text, split, few, count, case.long_context))
    return {
        "model": host.describe(),
        "blocks": list(window),
        "effort": effort,
        "bytes": sizes | {"skip": 0, "ReplaceMe": 0} | dict.fromkeys(ghosted, 2 * host.width**2),
        "processor_seconds_for_text": text_seconds,
        "fits": {name: report for name, (_, report) in fits.items()},
        "results": results,
    }


def tables(case: dict[str, Any]) -> list[str]:
    """Markdown."""
    lines = []
    for result in case["results"]:
        rows = result["rows"]
        where = "{}, blocks {}-{}".format(case["model"]["name"].split("/")[-1], *case["blocks"])
        lines += [
            f"### {where}, {result['passages']} passages of {result['tokens']:,} tokens",
            "",
            "| replacement | bytes | KL | of Ghosted Layers | agreement "
            "| default fit's KL minus this, 95% interval |",
            "| --- | ---: | ---: | ---: | ---: | --- |",
        ]
        for name, row in sorted(rows.items(), key=lambda item: -item[1]["kl"]):
            size, interval = case["bytes"].get(name), row.get("paired", {}).get("kl_interval")
            cells = [
                name,
                "" if size is None else f"{size:,}",
                f"{row['kl']:.4f}",
                f"{row['kl'] / rows[GHOSTED]['kl']:.3f}",
                f"{row['agreement']:.1%}",
                "{:+.4f} to {:+.4f}".format(*interval) if interval else "",
            ]
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return lines


def main(
    fit_text: Annotated[Path, typer.Option(exists=True, help="To fit and to choose on.")],
    score_text: Annotated[Path, typer.Option(exists=True, help="To score, and nothing else.")],
    output: Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="A folder.")],
    case: Annotated[
        list[str] | None, typer.Option(metavar="|".join(CASES), help="Default: all.")
    ] = None,
    effort: Annotated[float, typer.Option(help="As in hdcc fit.")] = 1.0,
    passages: Annotated[int, typer.Option(min=2, help="How many to score.")] = 128,
    as_json: JsonOption = False,
) -> None:
    if unknown := set(case or ()) - CASES.keys():
        raise typer.BadParameter(f"there is no case {', '.join(unknown)}")
    keep_freed_memory()
    output.mkdir(parents=True, exist_ok=True)
    texts = [corpus_digest(read_articles(path)) for path in (fit_text, score_text)]
    if (note := output / "texts.json").exists() and json.loads(note.read_text()) != texts:
        raise typer.BadParameter(f"{output} holds results for other text: give another folder")
    kept_json(note, texts)
    results = {}
    for name in case or CASES:
        stem = output / f"{name}-effort-{effort:g}"
        record = stem.with_name(f"{stem.name}-{passages}-passages.json")
        if not record.exists():
            kept_json(record, run_case(CASES[name], fit_text, score_text, stem, effort, passages))
        results[name] = json.loads(record.read_text())
    if as_json:
        print_json(results)
    else:
        say(*(line for result in results.values() for line in tables(result)))


if __name__ == "__main__":
    typer.run(main)
