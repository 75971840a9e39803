"""`hdcc eval`: what meshes cost a model in quality, and gain it in size and speed."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import parsing
from ..eval_text import print_evaluation
from ..options import text as shared
from ..options.artifacts import ThreadsOption
from ..options.html import HtmlOption, page_writer
from ..terminal import JsonOption, print_json

BETWEEN_PATHS = "\0"
MISSED_GATE = 3


class Command(parsing.Command):
    """Lets one `--against` take several paths."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for arg in args:
            in_set = joined[-2:-1] == ["--against"] or "".join(joined[-1:]).startswith("--against=")
            if in_set and not arg.startswith("-"):
                joined[-1] += BETWEEN_PATHS + arg
            else:
                joined.append(arg)
        return super().parse_args(ctx, joined)


def command(
    model: shared.ModelArgument,
    meshes: Annotated[
        list[Path],
        typer.Argument(metavar="MESH...", help="Artifacts or floating .npz meshes, run jointly."),
    ],
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="MESH...", help="A set to compare with. Repeat it for another set."),
    ] = None,
    text: shared.TextOption = None,
    passages: shared.PassagesOption = 64,
    tokens: shared.TokensOption = 64,
    scored: shared.ScoredOption = None,
    exclude: shared.ExcludeOption = None,
    allow_seen: Annotated[
        bool,
        typer.Option("--allow-seen", help="Score fitted and excluded articles too: not held out."),
    ] = False,
    train_text: Annotated[
        Path | None,
        typer.Option(exists=True, metavar="FILE", help="Text for the mean update control."),
    ] = None,
    gate_kl: Annotated[float, typer.Option(help="The gate: the most KL.")] = 0.05,
    gate_agreement: Annotated[float, typer.Option(help="The gate: the least agreement.")] = 0.95,
    require_gate: Annotated[
        bool,
        typer.Option("--require-gate", help=f"Exit with status {MISSED_GATE} on a missed gate."),
    ] = False,
    speed: Annotated[bool, typer.Option(help="Time prefill and decoding.")] = True,
    continuations: Annotated[int, typer.Option(min=0, help="Passages to continue greedily.")] = 4,
    blocks: Annotated[
        list[str] | None,
        typer.Option(metavar="FIRST-LAST", help="Each mesh's window, if the meshes record none."),
    ] = None,
    name: shared.NameOption = None,
    engine: Annotated[str, typer.Option(metavar="fast|literal", help="What runs meshes.")] = "fast",
    threads: ThreadsOption = 1,
    seed: shared.SeedOption = 0,
    host: shared.HostOption = None,
    dtype: shared.DtypeOption = None,
    html: HtmlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure meshes in a model, against controls, on text that they were not fitted to."""
    from ....surrogate.evaluation import Protocol, evaluate

    write_page = page_writer(html, text, train_text, *exclude or ())
    protocol = Protocol(
        passages=passages,
        tokens=tokens,
        scored=scored,
        seed=seed,
        gate_kl=gate_kl,
        gate_agreement=gate_agreement,
        allow_seen=allow_seen,
        engine=engine,
        threads=threads,
        continuations=continuations,
        speed=speed,
    )
    print(f"Gate: KL at most {gate_kl:g}, agreement at least {gate_agreement:.2%}", file=sys.stderr)
    report = evaluate(
        model,
        *meshes,
        text=text,
        against=[paths.split(BETWEEN_PATHS) for paths in against or ()],
        protocol=protocol,
        exclude=exclude or (),
        train_text=train_text,
        blocks=[shared.parse_blocks(window) for window in blocks or ()],
        name=name,
        host=host,
        dtype=dtype,
    )
    (print_json if as_json else print_evaluation)(report)
    write_page(report)
    if require_gate and not report["gate"]["passed"]:
        print("hdcc: the gate was missed", file=sys.stderr)
        raise typer.Exit(MISSED_GATE)
