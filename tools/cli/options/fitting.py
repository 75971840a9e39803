"""The options shared by `scan`, `fit`, `diagnose` and `compress`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ....runtime.errors import HdccError
from ....runtime.heap import keep_freed_memory
from ..terminal import print_json, say
from . import text as shared

if TYPE_CHECKING:
    from ....surrogate.fitting.jobs import Study

RanksOption = Annotated[
    list[str] | None,
    typer.Option(
        "--rank",
        "--ranks",
        metavar="R[,R...]",
        help="How many directions a mesh works in. Give several to compare them.",
    ),
]
QuoteTextOption = Annotated[
    bool,
    typer.Option(
        "--quote-text",
        help="Take calibration samples, and any quotes in a report, from your text. That text can "
        "then be read back from the output.",
    ),
]
EstimateOption = Annotated[
    bool, typer.Option("--estimate", help="Say what it would cost, and stop.")
]
SELECTION_NOTE = (
    "Selection evidence, from the validation text. For held-out figures, run hdcc eval."
)


@dataclass(frozen=True)
class Inputs:
    """The model, and the text to fit on."""

    model: shared.ModelArgument
    revision: shared.RevisionOption = None
    adapter: shared.AdapterOption = None
    text: shared.TextOption = None
    column: shared.ColumnOption = None
    blend: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="With --text, the share of the training text that the model writes, so that "
            "other kinds of text still work. 0 fits on --text alone.",
        ),
    ] = None
    exclude: shared.ExcludeOption = None
    passages: Annotated[
        int | None, typer.Option(min=1, help="Train on at most this many passages.")
    ] = None
    tokens: shared.TokensOption = 64
    scored: shared.ScoredOption = None
    seed: shared.SeedOption = 0
    host: shared.HostOption = None
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="float32|bfloat16|float16",
            help="The type in which the model multiplies. Default: bfloat16 where that is faster.",
        ),
    ] = None
    trust_remote_code: shared.TrustOption = False

    @property
    def files(self) -> list[Path | None]:
        return [self.text, *(self.exclude or ())]


@dataclass(frozen=True)
class StudyInputs(Inputs):
    validation: Annotated[
        int | None, typer.Option(min=1, help="Validate on at most this many passages.")
    ] = None
    cache: Annotated[
        Path | None,
        typer.Option(
            file_okay=False,
            metavar="DIR",
            help="Keep the captured activations here, and reuse those already there. Your text "
            "can be read back from them.",
        ),
    ] = None

    def study(self, quote_text: bool = False) -> "Study":
        from ....surrogate.fitting.jobs import Study

        keep_freed_memory()
        fields: dict[str, Any] = vars(self) | {"exclude": self.exclude or ()}
        return Study(**fields, quote_text=quote_text)


def print_estimate(expected: dict[str, Any], as_json: bool) -> None:
    from ....surrogate.fitting.costs import in_words

    if as_json:
        print_json(expected)
    else:
        say(f"This takes {in_words(expected)}.")


def listed(given: list[str] | None) -> list[str]:
    """The distinct items of an option that may be repeated, or hold commas."""
    return list(dict.fromkeys(item.strip() for text in given or () for item in text.split(",")))


def parse_ranks(given: list[str] | None) -> list[int]:
    for item in (items := listed(given)):
        if not re.fullmatch(r"[0-9]{1,9}", item):
            raise HdccError(f"--rank takes whole numbers, as in 64,128, not {item!r}")
    return list(dict.fromkeys(map(int, items)))
