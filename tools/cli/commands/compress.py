"""`hdcc compress`: from a model to a smaller, faster one, with its report."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime.errors import HdccError
from ..eval_text import print_evaluation
from ..options import fitting
from ..options import text as shared
from ..terminal import JsonOption, print_json, print_table, say

QUICK_EFFORT = 0.0625
HELD_OUT_PASSAGES = 64


def command(
    model: shared.ModelArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The new model's folder.")
    ] = None,
    replace: Annotated[int | None, typer.Option(min=1, help="How many blocks to replace.")] = None,
    max_kl: Annotated[
        float | None, typer.Option(help="Replace as many as keep validation KL within this.")
    ] = None,
    blocks: Annotated[
        list[str] | None,
        typer.Option(metavar="FIRST-LAST", help="Replace this window. Repeat it for another."),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help=f"--effort {QUICK_EFFORT}, and half the held-out text.")
    ] = False,
    effort: Annotated[
        float | None, typer.Option(help="Multiplies the amounts of text and training. Default: 1.")
    ] = None,
    budget: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="BYTES", help="For each replaced block. Default: 2 x width x width."
        ),
    ] = None,
    max_runs: Annotated[
        int | None, typer.Option(min=1, help="The most separate stretches of replaced blocks.")
    ] = None,
    text: shared.TextOption = None,
    held_out: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            metavar="FILE",
            help="Text to score on. Default: some of --text's articles.",
        ),
    ] = None,
    passages: fitting.TrainPassagesOption = None,
    held_out_passages: Annotated[
        int | None, typer.Option(min=1, help=f"How many to score. Default: {HELD_OUT_PASSAGES}.")
    ] = None,
    tokens: shared.TokensOption = 64,
    scored: shared.ScoredOption = None,
    exclude: shared.ExcludeOption = None,
    gate_kl: Annotated[
        float | None, typer.Option(help="The gate: the most KL. Default: --max-kl, or 0.05.")
    ] = None,
    gate_agreement: Annotated[float, typer.Option(help="The gate: the least agreement.")] = 0.95,
    only_estimate: Annotated[
        bool, typer.Option("--estimate", help="Say what it would cost, and stop.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace all of DIR, if it is an earlier result.")
    ] = False,
    seed: shared.SeedOption = 0,
    host: shared.HostOption = None,
    dtype: fitting.FitDtypeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replace blocks with fitted meshes, and save the model. Run it again to resume."""
    from ....surrogate.hosts import choose_host

    choose_host(host)  # its extra also brings the plotting library that the next import needs
    from ....surrogate.compression import Job, Request, compress, estimate
    from ....surrogate.compression.costs import in_words
    from ....surrogate.evaluation import Protocol

    if quick and effort is not None:
        raise HdccError("--quick sets the effort: give one of --quick and --effort")
    request = Request(
        replace=replace,
        max_kl=max_kl,
        blocks=[shared.parse_blocks(window) for window in blocks or ()],
        effort=QUICK_EFFORT if quick else 1.0 if effort is None else effort,
        budget=budget,
        max_runs=max_runs,
        passages=passages,
    )
    protocol = Protocol(
        passages=held_out_passages or HELD_OUT_PASSAGES // (2 if quick else 1),
        tokens=tokens,
        scored=scored,
        seed=seed,
        gate_kl=(max_kl or Protocol.gate_kl) if gate_kl is None else gate_kl,
        gate_agreement=gate_agreement,
    )
    job = Job(model, request, text, held_out, exclude or (), protocol, host, dtype)
    fitting.keep_freed_memory()
    if only_estimate:
        expected = estimate(job)
        if as_json:
            print_json(expected)
        else:
            say(f"Replacing {expected['blocks']} blocks takes {in_words(expected)}.")
    elif output is None:
        raise HdccError("name the new model's folder with -o")
    else:
        (print_json if as_json else _print)(compress(job, output, overwrite))


def _print(report: dict[str, Any]) -> None:
    print_evaluation(report["evaluation"])
    say("")
    print_table(
        ["blocks", "bytes replaced", "bytes added", "artifact"],
        (
            [
                "{}-{}".format(*window["blocks"]),
                *(f"{window[key]:,}" for key in ("bytes_replaced", "bytes")),
                window["artifact"],
            ]
            for window in report["windows"]
        ),
    )
    size, folder = report["size"], Path(report["folder"])
    say(
        "",
        f"The weights went from {size['before']:,} to {size['after']:,} bytes.",
        f"The model is in {folder}, and its report is {folder / 'report.html'}.",
    )
