"""The records of JSON, JSON Lines, CSV, TSV and Parquet files."""

import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any

import duckdb

from ...runtime.errors import HdccError
from .files import File

LINES_ABOVE_HEADER = 10

Row = tuple[str | None, ...]
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_NAME = re.compile(r'(?!"?\d+"?$).{0,48}')
"""A cell that could name a column: short, and no number."""
_SEPARATORS = "\x1f\t;,|"
"""No text holds the first, which serves a header of one column."""


def json_values(name: str, text: str) -> list[Any]:
    """One value, or several in a row, as JSON Lines has them."""
    decoder, values, at = json.JSONDecoder(), [], 0
    while (gap := _BETWEEN_VALUES.match(text, at)) and gap.end() < len(text):
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise HdccError(f"{name}, line {error.lineno} is not JSON: {fault}") from None
        except (ValueError, RecursionError) as error:  # numbers or nesting past Python's limits
            raise HdccError(f"cannot read {name}: {error}") from None
        values.append(value)
    return values


def parquet_records(file: File) -> list[Any]:
    with _database(file.name) as database:
        table = database.read_parquet(io.BytesIO(file.data))
        kinds = zip(table.columns, map(str, table.types), strict=True)
        textual = [
            _quoted(name) for name, kind in kinds if "VARCHAR" in kind and "BLOB" not in kind
        ]
        if not textual:
            return []
        rows = table.project(", ".join(textual)).set_alias("rows").project("to_json(rows)")
        return [json.loads(row) for (row,) in rows.fetchall()]


def delimited_records(
    name: str, text: str, known: Collection[str], left_out: Counter[str]
) -> list[Any]:
    """The header gives the separator, since free text below it is full of every candidate."""
    lines = text.strip("\n").split("\n", LINES_ABOVE_HEADER + 1)
    if (above := _header(lines[: LINES_ABOVE_HEADER + 1], known)) is None:
        rows = _rows(name, text, skiprows=0)
        return [{f"column {n}": cell for n, cell in enumerate(row, 1)} for row in rows]
    left_out["lines above a header"] += sum(any(_cells(line)) for line in lines[:above])
    separator = max(_SEPARATORS, key=lines[above].count)
    header, *rows = _rows(name, "\n".join(lines[above:]), sep=separator, null_padding=True) or [()]
    names: list[str] = []
    for number, cell in enumerate(header, 1):
        names.append(cell if cell and cell.strip() and cell not in names else f"column {number}")
    width = len(_cells(lines[above]))
    for number, row in enumerate(rows, 1):
        if _filled(row[width:]):
            raise HdccError(
                f"row {number} below the header of {name} has more cells than the header: "
                "put quotes around each text that holds the separator"
            )
    return [dict(zip(names, row, strict=True)) for row in rows if row != header]


def has_tab_columns(name: str, text: str) -> bool:
    """Whether a `.txt` is a table that a spreadsheet saved, and not prose."""
    if "\t" in text.lstrip().partition("\n")[0].strip():
        with suppress(HdccError):
            filled = list(map(_filled, _rows(name, text, sep="\t", null_padding=True)))
            return 2 * sum(count > 1 for count in filled) > len(filled) > 1
    return False


def _header(lines: list[str], known: Collection[str]) -> int | None:
    """The first line with a known name, or else with several names, or else with any."""
    short = [n for n, line in enumerate(lines) if all(map(_NAME.fullmatch, _cells(line)))]
    unquoted = len(list(takewhile(lambda line: line.count('"') % 2 == 0, lines)))
    possible = [n for n in short if n < unquoted and not (n and ", " in lines[n])]
    for number in possible:
        if any(column_key(cell) in known for cell in _cells(lines[number])):
            return number
    top = [number for place, number in enumerate(possible) if number == place]
    several = (number for number in top if sum(map(bool, _cells(lines[number]))) > 1)
    return next(several, 0 if top else None)


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.split(max(_SEPARATORS, key=line.count))]


def _rows(name: str, text: str, **dialect: Any) -> list[Row]:
    """The table's rows, without empty ones and Markdown's code fences."""
    data = text.encode()
    with _database(name) as database:
        rows = database.read_csv(
            io.BytesIO(data),
            header=False,
            all_varchar=True,
            parallel=False,
            comment="",
            sample_size=-1,
            max_line_size=len(data) + 1024,
            **dialect,
        ).fetchall()
    return [row for row in rows if _filled(row) and row[0] != "```"]


def column_key(name: str) -> str:
    """Names of columns match whatever their case and the spaces around them."""
    return name.strip(' "\ufeff').casefold()


def _filled(row: Row) -> int:
    return sum(bool(cell and cell.strip()) for cell in row)


def _quoted(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


@contextmanager
def _database(name: str) -> Iterator[duckdb.DuckDBPyConnection]:
    """A DuckDB connection that downloads nothing, and writes nothing to disk."""
    settings: Any = {"autoinstall_known_extensions": False, "temp_directory": "", "threads": 1}
    try:
        with duckdb.connect(config=settings) as database:
            yield database
    except duckdb.Error as error:
        cause = re.sub(r"""['"]?DUCKDB_INTERNAL\S*""", "", str(error).partition("\n")[0])
        raise HdccError(f"cannot read {name} as a table: {cause}") from None
