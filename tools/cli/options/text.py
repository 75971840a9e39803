"""The options shared by every command that runs a model on text."""

import re
from pathlib import Path
from typing import Annotated

import typer

from ....runtime.errors import HdccError

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model's folder, or its Hugging Face name.")
]
TextOption = Annotated[
    Path | None,
    typer.Option(
        "--text",
        exists=True,
        metavar="FILE",
        help="Plain text, chats, a table (JSON, CSV, TSV, Parquet), or a folder or an archive of "
        "them. Without it, the model writes its own text.",
    ),
]
ColumnOption = Annotated[
    str | None,
    typer.Option("--column", metavar="NAME", help="The column or field that holds the text."),
]
TrustOption = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Let MODEL run the Python files that come with it."),
]
RevisionOption = Annotated[
    str | None,
    typer.Option("--revision", help="The branch, tag or commit of a model on the Hub."),
]
AdapterOption = Annotated[
    str | None,
    typer.Option(
        "--adapter", metavar="DIR", help="A LoRA adapter to merge: its folder, or its Hub name."
    ),
]
TokensOption = Annotated[
    int, typer.Option("--tokens", min=2, help="How many tokens a passage has.")
]
ScoredOption = Annotated[
    int | None,
    typer.Option(
        "--scored", min=1, metavar="N", help="Score the last N tokens of a passage. Default: half."
    ),
]
ExcludeOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--exclude",
        exists=True,
        dir_okay=False,
        metavar="MANIFEST",
        help="Leave out the articles in an earlier --json report, or in a list of hashes.",
    ),
]
NameOption = Annotated[
    str | None,
    typer.Option(
        "--name", help="If MODEL is a renamed or quantised copy, the name of the original."
    ),
]
SeedOption = Annotated[int, typer.Option("--seed", min=0, help="The seed of every random choice.")]
HostOption = Annotated[
    str | None,
    typer.Option(
        "--host",
        metavar="transformers|mlx",
        help="The library that runs the model. Default: mlx on a Mac.",
    ),
]
DtypeOption = Annotated[
    str | None,
    typer.Option(
        "--dtype",
        metavar="float32|bfloat16|float16",
        help="The type that the model runs in. Default: float32 up to two billion parameters, "
        "and as stored above that.",
    ),
]


def parse_blocks(text: str, option: str = "--blocks") -> tuple[int, int]:
    """`14-15`, or `14` for one block."""
    found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text.strip())
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise HdccError(f"{option} takes a first and a last block, as in 14-15, not {text!r}")
    return int(found[1]), int(found[2] or found[1])
