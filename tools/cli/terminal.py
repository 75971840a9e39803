"""What commands print. Text from files passes through `inert`, so it stays text."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def inert(text: object) -> str:
    """`text` with each control character spelled out as an escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(*lines: object) -> None:
    for line in lines:
        print(inert(line))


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
