"""What commands print. Text from files passes through `inert`, so it stays text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from ...runtime.errors import inert

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
KEPT_IN_TEXT = "\n\t\xa0\u200c\u200d\u202f\u3000"
"""Line ends, tabs, spaces and emoji's joiners stay as they are in a model's text."""


def say(*lines: object) -> None:
    for line in lines:
        print(inert(line))


def warn(line: str) -> None:
    print(f"hdcc: {inert(line)}", file=sys.stderr)


def stream_text(text: str) -> None:
    """A piece of a model's text."""
    print(
        re.sub(f"[^{KEPT_IN_TEXT}]+", lambda run: inert(run[0]), text),
        end="",
        flush=True,
    )


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A table that never drops or cuts a cell, however narrow the terminal."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(inert, row))
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)
