"""`hdcc diagnose`: whether a mesh lacks room in its decoder, or predicts badly within it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ....surrogate.evaluation.phrases import figure, fitting_text
from ..options import fitting
from ..options import text as shared
from ..options.html import HtmlOption, page_writer
from ..terminal import JsonOption, print_json, print_table, say


def command(
    model: shared.ModelArgument,
    path: Annotated[Path, typer.Argument(metavar="MESH", help="A floating mesh, .npz.")],
    ranks: fitting.RanksOption = None,
    blocks: Annotated[
        str | None, typer.Option(metavar="FIRST-LAST", help="The window, if the mesh records none.")
    ] = None,
    name: shared.NameOption = None,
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
    """Split a mesh's error by its decoder's span, and show what an oracle reaches at each rank."""
    from ....compiler import read_mesh
    from ....surrogate.fitting import Source, diagnose, scanning, split_text
    from ....surrogate.fitting.store import opened_store
    from ....surrogate.hosts import load_host

    write_page = page_writer(html, path, text, *exclude or ())
    mesh, window = read_mesh(path), shared.parse_blocks(blocks) if blocks else None
    wanted, source = fitting.parse_ranks(ranks), Source.read(text, exclude or ())
    fitting.keep_freed_memory()
    loaded = load_host(model, host, dtype=dtype, fast=True)
    count = passages or source.passages_for(scanning.wanted_tokens(loaded.width), tokens)
    with opened_store(loaded, cache) as store:
        split = split_text(
            store, source, count, tokens, scored=scored, validation=validation, seed=seed, mesh=mesh
        )
        report = diagnose(store, split, mesh, window, wanted, name)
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
    say("", "An oracle is handed the true coordinates, which no mesh has.", fitting.SELECTION_NOTE)
