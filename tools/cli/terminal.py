"""What commands print and read. Text from files passes through `inert`, so it stays text."""

import io
import json
import re
import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Annotated, Any, TextIO

import typer

from ...runtime.errors import ContextError, HdccError, inert

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""All that a terminal acts on, but for tabs and line feeds."""
BYTE_ORDER_MARK = "\ufeff"


def say(*lines: object) -> None:
    for line in lines:
        print(inert(line))


def warn(line: str) -> None:
    print(f"hdcc: {inert(line)}", file=sys.stderr)


def stream_text(text: str) -> None:
    """A piece of a model's text: exactly, as UTF-8, or with control codes escaped at a terminal."""
    if sys.stdout.isatty():
        text = CONTROL_CODES.sub(lambda code: inert(code[0]), text)
    elif isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    print(text, end="", flush=True)


def read_prompt(limit: int) -> str:
    """All of standard input but a byte order mark, or at a terminal one typed or pasted message.

    It stops reading, and refuses, after `limit` characters.
    """
    if _screen():
        with closing(read_messages(limit)) as messages:
            return next(messages, "")
    return _within(_standard_input().read(limit + 1), limit).removeprefix(BYTE_ORDER_MARK)


def read_messages(limit: int) -> Generator[str, None, None]:
    """Each line of standard input that is not blank. At a terminal, a paste is one message."""
    with closing(_lines(limit)) as lines:
        for line in lines:
            if (message := line.removeprefix(BYTE_ORDER_MARK).rstrip("\r\n")).strip():
                yield message


def _lines(limit: int) -> Generator[str, None, None]:
    if screen := _screen():
        from .line_editor import edited_lines

        yield from edited_lines(screen)
    else:
        source = _standard_input()
        while line := source.readline(limit + 1):
            yield _within(line, limit)


def _screen() -> TextIO | None:
    """Where to show what is typed, if the input is a terminal."""
    if not (sys.stdin and sys.stdin.isatty()):
        return None
    return next((stream for stream in (sys.stdout, sys.stderr) if stream.isatty()), None)


def _standard_input() -> TextIO:
    """As UTF-8 in any locale. Other bytes pass, and the model then says where they are."""
    if not isinstance(sys.stdin, io.TextIOWrapper):
        raise HdccError("standard input is closed, so there is nothing to read")
    sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape", newline="\n")
    return sys.stdin


def _within(text: str, limit: int) -> str:
    if len(text) > limit:
        raise ContextError(f"over {limit:,} characters do not fit in the model's context")
    return text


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
