"""`hdcc diagnose`: whether a mesh lacks room in its decoder, or predicts badly within it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ....surrogate.phrases import figure, fitting_text
from ..options import fitting
from ..options.groups import grouped
from ..options.html import HtmlOption, page_writer
from ..options.text import NameOption, parse_blocks
from ..terminal import JsonOption, print_json, print_table, say


@grouped
def command(
    inputs: fitting.StudyInputs,
    path: Annotated[
        Path,
        typer.Argument(metavar="MESH", help="A fitted mesh's .npz file, or a result that has one."),
    ],
    ranks: fitting.RanksOption = None,
    blocks: Annotated[
        str | None,
        typer.Option(metavar="FIRST-LAST", help="The mesh's blocks, if it does not record them."),
    ] = None,
    name: NameOption = None,
    html: HtmlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say whether a mesh needs a higher rank, or better features and more training."""
    from ....compiler import read_mesh
    from ....surrogate.fitting.jobs import fitted_mesh_in

    write_page = page_writer(html, path, *inputs.files)
    window = None if blocks is None else parse_blocks(blocks)
    mesh = read_mesh(fitted_mesh_in(path))
    report = inputs.study().diagnose(mesh, window, fitting.parse_ranks(ranks), name)
    (print_json if as_json else _print)(report)
    write_page(report)


def _print(report: dict[str, Any]) -> None:
    def parts(name: str, split: dict[str, Any]) -> list[str]:
        shares = (figure(split[key], ".1%") for key in ("outside_share", "inside_share"))
        error = figure(split["endpoint_error"], ".3f")
        return [name.replace("_", " "), error, *shares, figure(split["identity_gap"], ".0e")]

    def reached(name: str, row: dict[str, Any]) -> list[str]:
        error = figure(row["endpoint_error"], ".3f")
        return [name, error, figure(row["kl"]), figure(row["agreement"], ".1%")]

    mesh, rank = report["mesh"], report["decoder_rank"]
    where = "{} blocks {}-{}".format(report["model"]["name"], *report["blocks"])
    say(f"{where}: a {mesh['features']} mesh whose decoder has rank {rank}")
    say(fitting_text(report), "")
    print_table(
        ["squared error", "endpoint error", "outside the decoder", "inside", "identity gap"],
        [parts(name, split) for name, split in report["error_split"].items()],
    )
    say("")
    rows = [reached("skip", report["skip"]), reached("mesh", mesh)]
    rows.append(reached(f"oracle, this decoder ({rank})", report["decoder_oracle"]))
    rows += [reached(f"oracle, rank {row['rank']}", row) for row in report["ladder"]]
    print_table(["capacity ladder", "residual", "KL", "agreement"], rows)
    say(
        "",
        "An oracle runs the real blocks and keeps that many directions of what they add.",
        fitting.SELECTION_NOTE,
    )
