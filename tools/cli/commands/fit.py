"""`hdcc fit`: a mesh for one window of a model."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime.errors import HdccError
from ....surrogate.phrases import control_kept, figure, fitting_text, interval
from ..eval_text import print_differences
from ..options import fitting
from ..options.groups import grouped
from ..options.text import parse_blocks
from ..terminal import JsonOption, print_json, print_table, say


@grouped
def command(
    inputs: fitting.StudyInputs,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="The .npz file to save it in."),
    ] = None,
    blocks: Annotated[
        str | None,
        typer.Option(metavar="FIRST-LAST", help="The blocks to replace, counted from 0."),
    ] = None,
    budget: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="BYTES",
            help="The most that the compiled mesh may take. Default: 2 x width x width.",
        ),
    ] = None,
    effort: Annotated[
        float, typer.Option(help="Multiplies the amounts of text and of training, and so the time.")
    ] = 1.0,
    features: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[,NAME...]",
            help="The form of the mesh: gated (the default), normalised, or one of the classic "
            "linear, causal, multiscale and bias. Give several to compare them.",
        ),
    ] = None,
    ranks: fitting.RanksOption = None,
    start: Annotated[
        Path | None,
        typer.Option("--from", metavar="MESH", help="Train this mesh further, and fit no new one."),
    ] = None,
    endpoint_steps: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="Steps of the first training, in which the mesh imitates its blocks. "
            "Default: set by --effort.",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="Steps of the second training, which lowers the KL of the model's output. "
            "Default: set by --effort, and 0 for a classic form.",
        ),
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(
            help="The learning rate at which the second training starts, as a share of a weight's "
            "usual size."
        ),
    ] = None,
    endpoint_weight: Annotated[
        float | None,
        typer.Option(
            help="How much the mesh's own squared error counts beside the KL, in the second "
            "training. Default: 0.1."
        ),
    ] = None,
    order: Annotated[
        str | None,
        typer.Option(
            metavar="shuffled|sequential",
            help="The order of the passages in the second training. Default: shuffled.",
        ),
    ] = None,
    quote_text: fitting.QuoteTextOption = False,
    only_estimate: fitting.EstimateOption = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier mesh of the same name.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Fit a mesh to a window of blocks. Run the same command again to resume one that stopped."""
    from ....surrogate.fitting import Recipe, Training
    from ....surrogate.fitting.recipes import TRAINED

    settings: dict[str, Any] = {"rate": rate, "endpoint_weight": endpoint_weight, "order": order}
    given = {name: value for name, value in settings.items() if value is not None}
    recipe = Recipe(
        features=fitting.listed(features) or Recipe.features,
        ranks=fitting.parse_ranks(ranks),
        budget=budget,
        effort=effort,
        endpoint_steps=endpoint_steps,
        steps=steps,
        training=Training(**given),
    )
    if start and (features or ranks or endpoint_steps is not None):
        raise HdccError(
            "--from trains a mesh in the shape that it has, so --features, --rank and "
            "--endpoint-steps do not apply"
        )
    if not set(recipe.features) & set(TRAINED):
        if endpoint_steps is not None:
            raise HdccError(f"--endpoint-steps applies only to the forms {' and '.join(TRAINED)}")
        if given and steps is None:
            option = next(iter(given)).replace("_", "-")
            raise HdccError(f"--{option} needs --steps, since a classic form takes none by default")

    window = None if blocks is None else parse_blocks(blocks)
    if only_estimate:
        expected = inputs.study(quote_text).estimate_fit(window, recipe, start)
        fitting.print_estimate(expected, as_json)
    elif output is None:
        raise HdccError("name the mesh's file with -o, as in -o mesh.npz")
    elif fitted := inputs.study(quote_text).fit(output, window, recipe, start, overwrite):
        report = fitted.report
        (print_json if as_json else _print)(report)
        if not fitted.compiled:
            reason = report["candidates"][report["chosen"]]["compile_error"]
            raise HdccError(f"{output} is saved, but does not compile as it stands: {reason}")


def _print(report: dict[str, Any]) -> None:
    def cells(figures: dict[str, Any]) -> list[str]:
        kl = figure(figures["kl"]), interval(figures["kl_interval"])
        return [*kl, figure(figures["agreement"], ".1%"), figure(figures["endpoint_error"], ".3f")]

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
    headings = ["mesh", "parameters", "compiled bytes", "KL", "95% interval", "agreement"]
    for name in ("mean", "skip"):
        if name != report["chosen"]:
            rows.append([name, "", "", *cells(report[name]), ""])
    print_table([*headings, "endpoint error", "kept"], rows)
    print_differences(report["differences"], {})
    say("", fitting.SELECTION_NOTE, *control_kept(report))
    if report["compared"] > 1:
        paths = ", ".join(c["saved"]["path"] for c in report["candidates"].values() if "saved" in c)
        say(f"Compared {report['compared']} candidates, saved as {paths}.")
    say(
        f"Saved {report['chosen']} as {report['saved']['path']}. The file gives the same outputs "
        "as the fitted mesh, and none depends on a later token."
    )
