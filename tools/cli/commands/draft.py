"""`hdcc draft`: fit a draft mesh, and add it to a compiled model."""

from pathlib import Path
from typing import Annotated

import typer

from ....runtime import load_whole
from ....runtime.files import check_output
from ....runtime.format.model_file import COMPILED_MODEL
from ....runtime.model_cache import located
from ..options.artifacts import ThreadsOption, refuse_options
from ..options.text import ColumnOption, SeedOption
from ..terminal import JsonOption, print_json, say


def command(
    source: Annotated[str, typer.Argument(metavar="MODEL", help="A compiled model.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    effort: Annotated[
        float | None,
        typer.Option(help="Multiplies the amounts of text and of training, and so the time."),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(help="Text or chats like yours, for the model to write on from.")
    ] = None,
    column: ColumnOption = None,
    reuse: Annotated[
        Path | None,
        typer.Option(help="Take the draft of this compilation of the checkpoint, and fit none."),
    ] = None,
    seed: SeedOption = 0,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a mesh that guesses a model's next tokens, and add it to the file. No reply changes."""
    from ....surrogate.drafting import fit_draft, reuse_draft

    if reuse:
        refuse_options("does not go with --reuse", effort=effort, text=text)
    refuse_options("goes with --text", column=None if text else column)
    model = located(source)
    check_output(output, COMPILED_MODEL, model, reuse)
    loaded = load_whole(model, threads=threads, draft=False)
    if reuse:
        drafted = reuse_draft(loaded, reuse)
    else:
        amount = 1.0 if effort is None else effort
        drafted = fit_draft(loaded, effort=amount, text=text, column=column, seed=seed)
    drafted.save(output)
    report = drafted.report
    if as_json:
        print_json({"output": str(output)} | report)
        return
    share = report["draft_bytes"] / loaded.file.size_without_draft
    say(f"{output}: the draft mesh adds {report['draft_bytes']:,} bytes, or {share:.1%}")
    if isinstance(right := report.get("first_guess_right"), float):
        say(f"on text that it was not fitted to, {right:.0%} of its first guesses were right")
