"""`hdcc scan`: which windows of a model are cheapest to replace."""

from typing import Annotated, Any

import typer

from ....surrogate.phrases import figure, fitting_text
from ..options import fitting
from ..options.groups import grouped
from ..options.html import HtmlOption, page_writer
from ..terminal import JsonOption, print_json, print_table, say


@grouped
def command(
    inputs: fitting.StudyInputs,
    length: Annotated[int, typer.Option(min=1, help="How many blocks each window has.")] = 2,
    ranks: fitting.RanksOption = None,
    html: HtmlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the blocks that are cheapest to replace, by giving every window a quick fit."""
    write_page = page_writer(html, *inputs.files)
    report = inputs.study().scan(length, fitting.parse_ranks(ranks))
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
    errors = "An error is that of the window's output, as a share of what its blocks add."
    say("", errors, fitting.SELECTION_NOTE)
