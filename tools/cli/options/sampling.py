"""The options that `generate` and `chat` share."""

from typing import Annotated

import typer

MostTokensOption = Annotated[int, typer.Option("--tokens", min=1, help="The most tokens to write.")]
TemperatureOption = Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")]
TopKOption = Annotated[
    int | None, typer.Option(min=0, help="Sample among only so many of the likeliest tokens.")
]
TopPOption = Annotated[
    float | None,
    typer.Option(
        help="Sample among the fewest likeliest tokens that have this share of the chance."
    ),
]
SeedOption = Annotated[int, typer.Option(min=0, help="For sampling: one seed gives one text.")]
SystemOption = Annotated[str | None, typer.Option(help="The system message of the chat.")]
