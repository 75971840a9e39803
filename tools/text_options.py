"""The options shared by every command that runs a model on text."""

from pathlib import Path
from typing import Annotated

import typer

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model's folder, or its Hugging Face name.")
]
TextOption = Annotated[
    Path | None,
    typer.Option(
        "--text",
        exists=True,
        metavar="FILE",
        help="Plain text, a folder, JSON Lines or SQuAD JSON. Without it the model writes its own.",
    ),
]
PassagesOption = Annotated[int, typer.Option("--passages", min=1, help="How many passages.")]
TokensOption = Annotated[int, typer.Option("--tokens", min=2, help="Tokens in each passage.")]
ScoredOption = Annotated[
    int | None,
    typer.Option("--scored", min=1, help="Score each passage's last N positions (default: half)."),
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
SeedOption = Annotated[int, typer.Option("--seed", min=0, help="Seed of every random choice.")]
HostOption = Annotated[
    str | None,
    typer.Option("--host", metavar="transformers|mlx", help="Default: MLX on a Mac."),
]
DtypeOption = Annotated[
    str | None,
    typer.Option(
        "--dtype",
        metavar="float32|bfloat16|float16",
        help="Default: float32 up to two billion parameters, and as stored above that.",
    ),
]
