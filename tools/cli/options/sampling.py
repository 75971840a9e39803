"""The options that `generate` and `chat` share."""

import json
from typing import Annotated, Any

import typer

from ....runtime import HdccError

MostTokensOption = Annotated[int, typer.Option("--tokens", min=1, help="The most tokens to write.")]
TemperatureOption = Annotated[
    float | None, typer.Option(min=0, help="0 takes the likeliest token.")
]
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
MinPOption = Annotated[
    float | None,
    typer.Option(help="Sample among the tokens that have this share of the likeliest's chance."),
]
RepetitionPenaltyOption = Annotated[
    float | None, typer.Option(help="Above 1, tokens of the prompt or the reply are less likely.")
]
PresencePenaltyOption = Annotated[
    float | None, typer.Option(help="Taken from the logit of each token that the reply has.")
]
FrequencyPenaltyOption = Annotated[
    float | None, typer.Option(help="The same, once for each time that the reply has it.")
]
StopOption = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End before this text. It may repeat.")
]
DraftOption = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL", help="A smaller model with the same tokens, to guess ahead with."
    ),
]
NoDraftOption = Annotated[
    bool, typer.Option("--no-draft", help="Make no guesses, not even by lookup. No reply changes.")
]
VariableOption = Annotated[
    list[str] | None,
    typer.Option(
        "--variable",
        metavar="NAME=VALUE",
        help="For the chat template, such as enable_thinking=false. It may repeat.",
    ),
]


def parse_variables(given: list[str] | None) -> dict[str, Any]:
    """A value is JSON or Python's True, False or None, and otherwise a string as it stands."""
    variables = {}
    for each in given or ():
        name, equals, value = each.partition("=")
        if not (equals and name.isidentifier()):
            raise HdccError(f"--variable takes NAME=VALUE, not {each!r}")
        try:
            variables[name] = json.loads(value)
        except ValueError:
            variables[name] = {"True": True, "False": False, "None": None}.get(value, value)
    return variables
