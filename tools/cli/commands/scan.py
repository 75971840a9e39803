"""`hdcc scan`: which windows of a model are cheapest to replace."""

from typing import Annotated, Any

import typer

from ....surrogate.evaluation.phrases import figure, fitting_text
from ..options import fitting
from ..options import text as shared
from ..options.html import HtmlOption, page_writer
from ..terminal import JsonOption, print_json, print_table, say


def command(
    model: shared.ModelArgument,
    length: Annotated[int, typer.Option(min=1, help="Blocks in each window.")] = 2,
    ranks: fitting.RanksOption = None,
    text: shared.TextOption = None,
    passages: fitting.TrainPassagesOption = None,
    validation: fitting.ValidationOption = None,
    tokens: shared.TokensOption = 64,
    scored: shared.ScoredOption = None,
    exclude: shared.ExcludeOption = None,
    cache: fitting.CacheOption = None,
    seed: shared.SeedOption = 0,
    host: shared.HostOption = None,
    dtype: fitting.FitDtypeOption = None,
    html: HtmlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rank every window by the validation KL of a quick fit, beside skipping and the mean."""
    from ....surrogate.fitting import Source, scanning, split_text
    from ....surrogate.fitting.store import opened_store
    from ....surrogate.hosts import load_host

    write_page = page_writer(html, text, *exclude or ())
    wanted, source = fitting.parse_ranks(ranks), Source.read(text, exclude or ())
    fitting.keep_freed_memory()
    loaded = load_host(model, host, dtype=dtype, fast=True)
    scanning.check_scan(loaded, length, wanted)
    count = passages or source.passages_for(scanning.wanted_tokens(loaded.width), tokens)
    held = validation or min(count, max(2, scanning.VALIDATION_TOKENS // tokens))
    with opened_store(loaded, cache) as store:
        split = split_text(store, source, count, tokens, scored=scored, validation=held, seed=seed)
        report = scanning.scan(store, split, length, wanted).report
    (print_json if as_json else _print)(report)
    write_page(report)


def _print(report: dict[str, Any]) -> None:
    headings = ["blocks", "skip KL", "mean KL"]
    for rank in report["ranks"]:
        headings += [f"rank {rank} KL", "agreement", "train error", "validation error"]
    table = []
    for window in report["windows"]:
        rows = window["rows"]
        cells = [
            "{}-{}".format(*window["blocks"]),
            *(figure(rows[n]["kl"]) for n in ("skip", "mean")),
        ]
        for row in (rows[f"rank-{rank}"] for rank in report["ranks"]):
            cells += [figure(row["kl"]), figure(row["agreement"], ".1%")]
            cells += [figure(row[key], ".3f") for key in ("train_endpoint_error", "endpoint_error")]
        table.append(cells)
    say(f"{report['model']['name']}: {len(table)} windows, best first by the KL of a quick fit")
    say(fitting_text(report), "")
    print_table(headings, table)
    say("", "Errors are endpoint errors.", fitting.SELECTION_NOTE)
