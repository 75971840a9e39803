"""`hdcc compress`: from a model to a smaller, faster one, with its report."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from ....runtime.errors import HdccError
from ....runtime.heap import keep_freed_memory
from ..options import fitting
from ..options.groups import grouped
from ..options.text import parse_blocks
from ..terminal import JsonOption, print_json, print_table, say

QUICK_EFFORT, QUICK_SIZE_EFFORT = 0.0625, 0.25


@grouped
def command(
    inputs: fitting.Inputs,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The new model's folder.")
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            "--size",
            metavar="SIZE",
            help="Make DIR/model.hdc, of at most so many bytes, kB, MB or GB, as in 70MB. With no "
            "size and no blocks to replace, it is the smallest that passes the gate.",
        ),
    ] = None,
    no_meshes: Annotated[
        bool,
        typer.Option("--no-meshes", help="For a size, keep every attention and every neuron."),
    ] = False,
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
        typer.Option(
            "--quick",
            help=f"Use --effort {QUICK_SIZE_EFFORT}, or {QUICK_EFFORT} to replace blocks, "
            "and score half as much.",
        ),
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
    only_estimate: fitting.EstimateOption = False,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace an earlier result in DIR. Your own files stay."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Make a model fit a size, or replace its blocks with meshes. Run it again to resume."""
    from ....surrogate.compression import Job, Request, Size, compress, estimate
    from ....surrogate.evaluation import Protocol

    if quick and effort is not None:
        raise HdccError("--quick sets the effort: give one of --quick and --effort")
    of_meshes = {"replace": replace, "max_kl": max_kl, "budget": budget, "max_runs": max_runs}
    given = [name for name, value in (of_meshes | {"blocks": blocks}).items() if value is not None]
    if given and (size is not None or no_meshes):
        raise HdccError(
            f"{'--no-meshes' if size is None else '--size'} is for a whole model, and "
            f"--{given[0].replace('_', '-')} is for replacing blocks in a host: give one of them"
        )
    if effort is None:
        effort = 1.0 if not quick else QUICK_EFFORT if given else QUICK_SIZE_EFFORT
    request: Request | Size = Size(size, effort, inputs.passages, not no_meshes)
    if given:
        windows = tuple(map(parse_blocks, blocks or ()))
        request = Request(replace, max_kl, windows, effort, budget, max_runs, inputs.passages)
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
        revision=inputs.revision,
        adapter=inputs.adapter,
    )
    keep_freed_memory()
    if only_estimate:
        (print_json if as_json else _print_estimate)(estimate(job))
    elif output is None:
        raise HdccError("name the new model's folder with -o")
    elif as_json:
        print_json(compress(job, output, overwrite))
    else:
        _print(compress(job, output, overwrite), output)


def _print_estimate(expected: dict[str, Any]) -> None:
    from ....surrogate.compression.costs import gate_in_words
    from ....surrogate.fitting.costs import in_words

    work = f"Replacing {expected['blocks']} blocks" if "blocks" in expected else "This"
    say(f"{work} takes {in_words(expected)}.")
    if (alone := expected.get("compiling_memory_bytes", math.inf)) < expected["memory_bytes"]:
        say(f"Compiling needs {decimal(alone)}. The rest is for scoring against the native model.")
    say(gate_in_words(expected))


def _print(report: dict[str, Any], folder: Path) -> None:
    from ....surrogate.phrases import controls_kept, instead_of_replacing
    from ..eval_text import print_evaluation

    if "evaluation" not in report:
        _print_plan(report)
        say("", f"The model is in {folder}, and has {report['size']['after']:,} bytes.")
        say(report["verdict"]["summary"])
        return
    print_evaluation(report["evaluation"])
    say("")
    (_print_plan if "plan" in report else _print_windows)(report)
    size = report["size"]
    say(
        "",
        *controls_kept(report),
        f"The weights went from {size['before']:,} to {size['after']:,} bytes.",
        *instead_of_replacing(report),
        f"The model is in {folder}, and its report is {folder / 'report.html'}.",
    )


def _print_plan(report: dict[str, Any]) -> None:
    from ....surrogate.phrases import planned_meshes

    plan = report["plan"]
    say(f"Bits a weight: {plan['weight_bits']:.2f} in all, and in each block:")
    say(" ".join(f"{bits:.1f}" for bits in plan["blocks"]))
    say(*planned_meshes(plan), *(f"Left out: {what}" for what in report["left_out"]))


def _print_windows(report: dict[str, Any]) -> None:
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
