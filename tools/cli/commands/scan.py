"""`hdcc scan`: which windows of a model are cheapest to replace."""

from typing import Annotated, Any

import typer

from ....surrogate.phrases import difference, figure, fitting_text, interval, span
from ..options import fitting
from ..options.groups import grouped
from ..options.html import HtmlOption, page_writer
from ..terminal import JsonOption, print_json, print_table, say


@grouped
def command(
    inputs: fitting.StudyInputs,
    length: Annotated[int, typer.Option(min=1, help="How many blocks each window has.")] = 2,
    ranks: fitting.RanksOption = None,
    only_estimate: fitting.EstimateOption = False,
    html: HtmlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the blocks that are cheapest to replace, by giving every window a quick fit."""
    if only_estimate:
        expected = inputs.study().estimate_scan(length, fitting.parse_ranks(ranks))
        fitting.print_estimate(expected, as_json)
        return
    write_page = page_writer(html, *inputs.files)
    report = inputs.study().scan(length, fitting.parse_ranks(ranks))
    (print_json if as_json else _print)(report)
    write_page(report)


def _print(report: dict[str, Any]) -> None:
    headings = ["blocks", "skip KL", "mean KL"]
    for rank in report["ranks"]:
        headings += [
            f"rank {rank} KL",
            "95% interval",
            "agreement",
            "train error",
            "validation error",
        ]
    table = []
    for window in report["windows"]:
        rows = window["rows"]
        cells = [
            "{}-{}".format(*window["blocks"]),
            *(figure(rows[n]["kl"]) for n in ("skip", "mean")),
        ]
        for row in (rows[f"rank-{rank}"] for rank in report["ranks"]):
            cells += [
                figure(row["kl"]),
                interval(row["kl_interval"]),
                figure(row["agreement"], ".1%"),
            ]
            cells += [figure(row[key], ".3f") for key in ("train_endpoint_error", "endpoint_error")]
        table.append(cells)
    say(f"{report['model']['name']}: {len(table)} windows, best first by the KL of a quick fit")
    say(fitting_text(report), "")
    print_table(headings, table)
    say("", "Paired differences in KL, of each window's best fit:")
    print_table(
        ["blocks", "minus skip", "95% interval", "", "minus the first", "95% interval", ""],
        (
            [span(window["blocks"]), *difference(window["minus_skip"], "kl")]
            + (difference(window["minus_first"], "kl") if place else [""] * 3)
            for place, window in enumerate(report["windows"])
        ),
    )
    errors = "An error is that of the window's output, as a share of what its blocks add."
    say("", errors, fitting.SELECTION_NOTE)
