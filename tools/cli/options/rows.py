"""The array that `run`, `trace`, `verify` and `bench` take: a mesh's rows, or a model's tokens."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ....runtime import InputError, Model, Program
from ....runtime.feeds import as_tokens
from ....runtime.files import ARRAY
from ....runtime.rows import Rows, as_rows
from .artifacts import refuse_options

RowsArgument = Annotated[
    Path, typer.Argument(help=".npy: [tokens, d] or [batch, tokens, d]; for a model, token ids.")
]
Q24Option = Annotated[bool, typer.Option("--q24", help="A mesh's rows are int64 Q24, in and out.")]


def read_floats(path: Path, width: int) -> Rows:
    """A `.npy` file, or bare rows of float32, as an exported program reads and writes them."""
    from ....runtime.array_files import read_array

    if path.suffix.lower() in (".npy", ".npz") or ARRAY.recognises(path):
        return read_array(path)
    if (size := path.stat().st_size) % (4 * width):
        raise InputError(
            f"{path} is no .npy, and its {size:,} bytes are not rows of {width} float32"
        )
    return np.fromfile(path, "<f4").reshape(-1, width)


def read_inputs(path: Path, target: Program | Model, q24: bool = False) -> Rows:
    from ....runtime.array_files import read_array

    if isinstance(target, Model):
        refuse_options("is for a mesh: a whole model takes token ids", q24=q24)
        array = read_array(path)
    else:
        array = read_floats(path, target.width)
        if not q24 and array.dtype.kind in "iu":
            raise InputError(f"{path} holds {array.dtype}, not floats: for Q24, add --q24")
    try:
        if isinstance(target, Model):
            return as_tokens(array, target.vocabulary)
        return as_rows(array, target.width, integers=q24)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
