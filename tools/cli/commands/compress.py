"""`hdcc compress`: from a model to a smaller, faster one, with its report."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime.errors import HdccError
from ..eval_text import print_evaluation
from ..options import fitting
from ..options.groups import grouped
from ..options.text import parse_blocks
from ..terminal import JsonOption, print_json, print_table, say

QUICK_EFFORT = 0.0625


@grouped
def command(
    inputs: fitting.Inputs,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The new model's folder.")
    ] = None,
    replace: Annotated[int | None, typer.Option(min=1, help="How many blocks to replace.")] = None,
    max_kl: Annotated[
        float | None,
        typer.Option(help="Replace as many blocks as keep the validation KL within this limit."),
    ] = None,
    blocks: Annotated[
        list[str] | None,
        typer.Option(metavar="FIRST-LAST", help="Replace this window. Repeat it for another."),
    ] = None,
    quick: Annotated[
        bool,
        typer.Option("--quick", help=f"Use --effort {QUICK_EFFORT}, and score half as much."),
    ] = False,
    effort: Annotated[
        float | None,
        typer.Option(
            help="Multiplies the amounts of text and of training, and so the time. Default: 1."
        ),
    ] = None,
    budget: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="BYTES",
            help="The most that the meshes may take for each block that they replace. "
            "Default: 2 x width x width.",
        ),
    ] = None,
    max_runs: Annotated[
        int | None,
        typer.Option(min=1, help="Keep the replaced blocks to at most this many stretches."),
    ] = None,
    held_out: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            metavar="FILE",
            help="The text to score the result on. Default: some of the articles of --text.",
        ),
    ] = None,
    held_out_passages: Annotated[
        int | None, typer.Option(min=1, help="How many passages to score. Default: 64.")
    ] = None,
    gate_kl: Annotated[
        float | None,
        typer.Option(help="The most KL that passes the gate. Default: --max-kl, or 0.05."),
    ] = None,
    gate_agreement: Annotated[
        float, typer.Option(help="The least agreement that passes the gate.")
    ] = 0.95,
    quote_text: fitting.QuoteTextOption = False,
    only_estimate: Annotated[
        bool, typer.Option("--estimate", help="Say what it would cost, and stop.")
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace an earlier result in DIR. Your own files stay."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Replace blocks with fitted meshes, and save the model. Run it again to resume."""
    from ....surrogate.hosts import choose_host

    choose_host(inputs.host)  # names the extra to install, which the imports below need
    from ....surrogate.compression import Job, Request, compress, estimate
    from ....surrogate.evaluation import Protocol

    if quick and effort is not None:
        raise HdccError("--quick sets the effort: give one of --quick and --effort")
    request = Request(
        replace=replace,
        max_kl=max_kl,
        blocks=tuple(map(parse_blocks, blocks or ())),
        effort=QUICK_EFFORT if quick else 1.0 if effort is None else effort,
        budget=budget,
        max_runs=max_runs,
        passages=inputs.passages,
    )
    protocol = Protocol.of(
        quick,
        passages=held_out_passages,
        tokens=inputs.tokens,
        scored=inputs.scored,
        seed=inputs.seed,
        gate_kl=max_kl if gate_kl is None else gate_kl,
        gate_agreement=gate_agreement,
        quote_text=quote_text,
    )
    job = Job(
        inputs.model,
        request,
        text=inputs.text,
        held_out=held_out,
        exclude=inputs.exclude or (),
        protocol=protocol,
        host=inputs.host,
        dtype=inputs.dtype,
        column=inputs.column,
        blend=inputs.blend,
        trust_remote_code=inputs.trust_remote_code,
    )
    fitting.keep_freed_memory()
    if only_estimate:
        (print_json if as_json else _print_estimate)(estimate(job))
    elif output is None:
        raise HdccError("name the new model's folder with -o")
    elif as_json:
        print_json(compress(job, output, overwrite))
    else:
        _print(compress(job, output, overwrite), output)


def _print_estimate(expected: dict[str, Any]) -> None:
    from ....surrogate.compression.costs import in_words
    from ....surrogate.compression.pipeline import gate_in_words

    say(f"Replacing {expected['blocks']} blocks takes {in_words(expected)}.")
    say(gate_in_words(expected))


def _print(report: dict[str, Any], folder: Path) -> None:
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
    size = report["size"]
    say(
        "",
        f"The weights went from {size['before']:,} to {size['after']:,} bytes.",
        f"The model is in {folder}, and its report is {folder / 'report.html'}.",
    )
