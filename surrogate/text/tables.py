"""The records of JSON, JSON Lines, CSV, TSV and Parquet files."""

import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import duckdb

from ...runtime.errors import HdccError
from .files import File

ROWS_ABOVE_HEADER = 10
LONGEST_NAME = 48
"""A first row with a longer cell is no header."""

Row = tuple[str | None, ...]
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_FENCE = re.compile(r"```\w*")
_UNUSED_SEPARATOR = "\x1f"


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
        rows = table.project(", ".join(textual)).query("rows", "SELECT to_json(rows) FROM rows")
        return [json.loads(row) for (row,) in rows.fetchall()]


def delimited_rows(name: str, text: str, separator: str | None = None) -> list[Row]:
    """Every row, the header among them. The separator and the quoting are worked out."""
    if not text.strip():
        return []
    data = text.encode()
    with _database(name) as database:
        return database.read_csv(
            io.BytesIO(data),
            header=False,
            all_varchar=True,
            null_padding=True,
            parallel=False,
            comment="",
            sample_size=-1,
            max_line_size=len(data) + 1024,
            **({"sep": separator} if separator else {}),
        ).fetchall()


def spreadsheet_rows(name: str, text: str) -> list[Row] | None:
    """The rows of a `.txt` that a spreadsheet saved, or None if it is prose."""
    if "\t" in text.lstrip().partition("\n")[0].strip():
        with suppress(HdccError):
            rows = [row for row in delimited_rows(name, text, "\t") if _filled(row)]
            full = sum(_filled(row) > 1 for row in rows)
            if 2 * full > len(rows) > 1 and _filled(rows[0]) == max(map(_filled, rows)):
                return rows
    return None


def named_rows(
    name: str, text: str, rows: list[Row], known: Collection[str], left_out: Counter[str]
) -> list[Any]:
    """Each row as a record. The header is the first row with a `known` name, or a full one."""
    rows = [row for row in rows if _filled(row) and not _FENCE.fullmatch(row[0] or "")]
    if not (top := rows[:ROWS_ABOVE_HEADER]):
        return []
    naming = (row for row in top if any(column_key(cell or "") in known for cell in row))
    header = next(naming, None)
    if header is None:
        header = max(top, key=_filled)
        if any(len(cell) > LONGEST_NAME or cell.strip().isdigit() for cell in header if cell):
            return [{f"column {n}": cell for n, cell in enumerate(row, 1)} for row in rows]
    if header[0] and _filled(header) == 1 < len(header) and _UNUSED_SEPARATOR not in text:
        # A spreadsheet that separates by semicolons leaves the commas of its one column bare.
        whole = delimited_rows(name, text, _UNUSED_SEPARATOR)
        if (header[0],) in whole:
            return named_rows(name, text, whole, known, left_out)
    above = rows.index(header)
    left_out["rows above a header"] += above
    names: list[str] = []
    for number, cell in enumerate(header, 1):
        names.append(cell if cell and cell.strip() and cell not in names else f"column {number}")
    last = max(number for number, cell in enumerate(header, 1) if cell and cell.strip())
    body = [row for row in rows[above + 1 :] if row != header]
    for number, row in enumerate(body, 1):
        if _filled(row[last:]):
            raise HdccError(
                f"row {number} below the header of {name} has more cells than the header: "
                "put quotes around each text that holds the separator"
            )
    return [dict(zip(names, row, strict=True)) for row in body]


def column_key(name: str) -> str:
    """Names of columns match whatever their case and the spaces around them."""
    return name.strip(' "\ufeff').casefold()


def _filled(row: Row) -> int:
    return sum(bool(cell and cell.strip()) for cell in row)


def _quoted(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


@contextmanager
def _database(name: str) -> Iterator[duckdb.DuckDBPyConnection]:
    """It downloads nothing, and writes nothing to disk."""
    settings: Any = {"autoinstall_known_extensions": False, "temp_directory": "", "threads": 1}
    try:
        with duckdb.connect(config=settings) as database:
            yield database
    except duckdb.Error as error:
        cause = re.sub(r"""['"]?DUCKDB_INTERNAL\S*""", "", str(error).partition("\n")[0])
        raise HdccError(f"cannot read {name} as a table: {cause}") from None
