"""The array of rows that `run`, `trace` and `verify` take."""

from pathlib import Path
from typing import Annotated

import typer

from ....runtime import InputError
from ....runtime.rows import Rows, as_rows

RowsArgument = Annotated[Path, typer.Argument(help=".npy: [tokens, d] or [batch, tokens, d].")]
Q24Option = Annotated[bool, typer.Option("--q24", help="Rows are int64 Q24, in and out.")]


def read_rows(path: Path, width: int, q24: bool) -> Rows:
    from ....compiler.array_files import read_array

    array = read_array(path)
    if not q24 and array.dtype.kind in "iu":
        raise InputError(f"{path} holds {array.dtype}, not floats: for Q24, add --q24")
    try:
        return as_rows(array, width, integers=q24)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
