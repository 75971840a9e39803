"""`hdcc eval`: what meshes cost a model in quality, and gain it in size and speed."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import parsing
from ..options import text as shared
from ..options.artifacts import EngineOption, ThreadsOption
from ..options.html import HtmlOption, page_writer
from ..terminal import JsonOption, print_json

BETWEEN_PATHS = "\0"
MISSED_GATE = 3


class Command(parsing.Command):
    """Lets one `--against` take several paths, by joining them with a character that none has."""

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
        typer.Argument(
            metavar="ARTIFACT...",
            help="A whole compiled model; or meshes, which run together; or a result folder.",
        ),
    ],
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARTIFACT...", help="A set to compare with. Repeat it for another set."
        ),
    ] = None,
    text: shared.TextOption = None,
    column: shared.ColumnOption = None,
    quick: Annotated[
        bool,
        typer.Option("--quick", help="Score about half as much. Amounts that you give still hold."),
    ] = False,
    passages: Annotated[
        int | None, typer.Option(help="How many passages to score. Default: 64.")
    ] = None,
    tokens: shared.TokensOption = 64,
    scored: shared.ScoredOption = None,
    slices: Annotated[
        bool,
        typer.Option(help="Also score the first positions, a long passage and each kind of text."),
    ] = True,
    long_tokens: Annotated[
        int | None,
        typer.Option(help="The long passage's length, up to the model's context. Default: 2048."),
    ] = None,
    replies: Annotated[
        int | None, typer.Option(help="How many requests a chat model answers. Default: 8.")
    ] = None,
    reply_tokens: Annotated[
        int | None, typer.Option(help="Cut a reply off after so many tokens. Default: 256.")
    ] = None,
    continuations: Annotated[int, typer.Option(help="How many passages to continue greedily.")] = 4,
    quote_text: Annotated[
        bool,
        typer.Option(
            "--quote-text", help="Put passages of your text, and its name, in the report."
        ),
    ] = False,
    exclude: shared.ExcludeOption = None,
    allow_seen: Annotated[
        bool,
        typer.Option(
            "--allow-seen",
            help="Score fitted and excluded articles too. The result is then not held out.",
        ),
    ] = False,
    train_text: Annotated[
        Path | None,
        typer.Option(exists=True, metavar="FILE", help="Fit the controls on this text."),
    ] = None,
    controls: Annotated[
        bool,
        typer.Option(
            help="For a whole model with meshes: also score skipping, the mean update and a "
            "linear map in their places."
        ),
    ] = True,
    train_tokens: Annotated[
        int | None,
        typer.Option(help="Fit those on so many tokens. Default: 16 x width, and at least 16,384."),
    ] = None,
    gate_kl: Annotated[float, typer.Option(help="The most KL that passes the gate.")] = 0.05,
    gate_agreement: Annotated[
        float, typer.Option(help="The least agreement that passes the gate.")
    ] = 0.95,
    require_gate: Annotated[
        bool,
        typer.Option("--require-gate", help=f"Exit with status {MISSED_GATE} on a missed gate."),
    ] = False,
    speed: Annotated[bool, typer.Option(help="Time prefill and decoding.")] = True,
    blocks: Annotated[
        list[str] | None,
        typer.Option(metavar="FIRST-LAST", help="Each mesh's window, if the meshes record none."),
    ] = None,
    name: shared.NameOption = None,
    engine: EngineOption = "fast",
    threads: ThreadsOption = None,
    seed: shared.SeedOption = 0,
    revision: shared.RevisionOption = None,
    adapter: shared.AdapterOption = None,
    host: shared.HostOption = None,
    dtype: shared.DtypeOption = None,
    trust_remote_code: shared.TrustOption = False,
    html: HtmlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure how far a compiled model, or a model with meshes, is from the native one."""
    from ....surrogate.evaluation import Protocol, evaluate
    from ..eval_text import print_evaluation

    write_page = page_writer(html, text, train_text, *exclude or ())
    protocol = Protocol.of(
        quick,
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
        slices=slices,
        long_tokens=long_tokens,
        replies=replies,
        reply_tokens=reply_tokens,
        quote_text=quote_text,
        controls=controls,
        train_tokens=train_tokens,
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
        column=column,
        blocks=[shared.parse_blocks(window) for window in blocks or ()],
        name=name,
        host=host,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        revision=revision,
        adapter=adapter,
    )
    (print_json if as_json else print_evaluation)(report)
    write_page(report)
    if require_gate and not report["gate"]["passed"]:
        print("hdcc: the gate was missed", file=sys.stderr)
        raise typer.Exit(MISSED_GATE)
