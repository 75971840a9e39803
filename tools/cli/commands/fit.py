"""`hdcc fit`: a mesh for one window of a model."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime.errors import HdccError
from ....runtime.files import replacing
from ....surrogate.evaluation.phrases import figure, fitting_text
from ..options import fitting
from ..options import text as shared
from ..terminal import JsonOption, print_json, print_table, say


def command(
    model: shared.ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The mesh, .npz.")],
    blocks: Annotated[
        str | None, typer.Option(metavar="FIRST-LAST", help="The window, from 0, inclusive.")
    ] = None,
    budget: Annotated[
        int | None,
        typer.Option(min=1, metavar="BYTES", help="Compiled size. Default: 2 x width x width."),
    ] = None,
    effort: Annotated[
        float, typer.Option(help="Multiplies the amounts of text and of training.")
    ] = 1.0,
    features: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[,NAME...]",
            help="gated (the default) or normalised; or, by the classic fit, linear, causal, "
            "multiscale or bias. Several make a sweep.",
        ),
    ] = None,
    ranks: fitting.RanksOption = None,
    start: Annotated[
        Path | None,
        typer.Option("--from", metavar="MESH", help="Train this mesh on output KL instead."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=0, help="Steps on output KL. Default: by effort; 0 after a classic fit."),
    ] = None,
    rate: Annotated[
        float | None, typer.Option(help="Their first size, as a share of a weight's usual size.")
    ] = None,
    endpoint_weight: Annotated[
        float, typer.Option(help="Of the relative squared endpoint error, beside the KL.")
    ] = 0.1,
    order: Annotated[
        str, typer.Option(metavar="shuffled|sequential", help="Of the passages in those steps.")
    ] = "shuffled",
    endpoint_steps: Annotated[
        int | None, typer.Option(min=0, help="Steps on weighted endpoints. Default: by effort.")
    ] = None,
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
    as_json: JsonOption = False,
) -> None:
    """Fit a mesh to a window of blocks. Run the same command again to resume one that stopped."""
    from ....compiler import read_mesh
    from ....surrogate import fitting as api
    from ....surrogate import sharding
    from ....surrogate.hosts import load_host

    _check_output(output)
    if start and (features or ranks or endpoint_steps is not None):
        raise HdccError("--from keeps the mesh's shape: drop --features, --rank, --endpoint-steps")
    training = api.Training(endpoint_weight=endpoint_weight, order=order)
    training = training if rate is None else replace(training, rate=rate)
    names = fitting.listed(features) or api.Recipe.features
    recipe = api.Recipe(
        names, fitting.parse_ranks(ranks), budget, effort, endpoint_steps, steps, training
    )
    mesh = read_mesh(start) if start else None
    window = shared.parse_blocks(blocks) if blocks else mesh.blocks if mesh else None
    if window is None:
        raise HdccError("give the window with --blocks, as in 14-15; hdcc scan ranks them")
    source = api.Source.read(text, exclude or ())

    fitting.keep_freed_memory()
    loaded = load_host(model, host, dtype=dtype, fast=True)
    recipe.check(loaded, window)
    count = passages or source.passages_for(recipe.wanted_tokens(tuning=bool(mesh)), tokens)
    store = api.Store(loaded, cache or output.with_name(f"{output.name}.partial"))
    try:
        split = api.split_text(
            store, source, count, tokens, scored=scored, validation=validation, seed=seed, mesh=mesh
        )
        if sharding.processes() > 1:  # under torchrun, the others help to capture and then leave
            for part in (split.train, split.validation):
                store.capture(part, window)
            if not sharding.disband():
                return
        if mesh:
            mesh = replace(mesh, precision=mesh.precision | ({"budget": budget} if budget else {}))
            fitted = api.refine(store, split, mesh, recipe.training_for(True), window)
        else:
            fitted = api.fit(store, split, window, recipe)
    except HdccError as error:
        store.abandon(keep_activations=cache is not None)
        if not isinstance(error, api.GradientError):
            raise
        record = output.with_suffix(".gradient.json")
        with replacing(record) as file:
            file.write(json.dumps(error.record, indent=2).encode())
        raise HdccError(f"{error}\nThe sweep is in {record}") from None

    report = fitted.report
    report["saved"] = api.save_and_replay(fitted.mesh, output)
    for name, candidate in fitted.candidates.items() if report["compared"] > 1 else ():
        path = output.with_suffix(f".{name}.npz")
        report["candidates"][name]["saved"] = api.save_and_replay(candidate, path)
    store.finish(keep_activations=cache is not None)
    (print_json if as_json else _print)(report)
    if not fitted.compiled:
        reason = report["candidates"][report["chosen"]]["compile_error"]
        raise HdccError(f"{output} is saved, but does not compile as it stands: {reason}")


def _check_output(output: Path) -> None:
    if output.suffix != ".npz":
        raise HdccError(f"a mesh is an .npz file: {output} needs that suffix")
    if not output.parent.is_dir():
        raise HdccError(f"cannot write {output}: there is no folder {output.parent}")


def _print(report: dict[str, Any]) -> None:
    def cells(figures: dict[str, Any]) -> list[str]:
        agreement = figure(figures["agreement"], ".1%")
        return [figure(figures["kl"]), agreement, figure(figures["endpoint_error"], ".3f")]

    def how(candidate: dict[str, Any]) -> str:
        notes = [f"ridge {candidate['ridge']:g}"] if "ridge" in candidate else []
        if trained := candidate.get("outputs"):
            notes.append(f"step {trained['kept_step']} of {trained['steps']} on output KL")
        return ", ".join(notes)

    say("{} blocks {}-{}".format(report["model"]["name"], *report["blocks"]))
    say(fitting_text(report), "")
    rows = [
        [
            name,
            figure(c["parameters"], ","),
            figure(c["bytes"], ","),
            *cells(c["validation"]),
            how(c),
        ]
        for name, c in report["candidates"].items()
    ]
    headings = "mesh", "parameters", "compiled bytes", "KL", "agreement", "endpoint error", "kept"
    print_table(headings, [*rows, ["skip", 0, 0, *cells(report["skip"]), ""]])
    say("", fitting.SELECTION_NOTE)
    if report["compared"] > 1:
        paths = ", ".join(c["saved"]["path"] for c in report["candidates"].values())
        say(f"Compared {report['compared']} candidates, saved as {paths}.")
    say(f"Saved {report['chosen']} as {report['saved']['path']}; it replays exactly and is causal.")
