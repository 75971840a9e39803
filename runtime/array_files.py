"""Arrays from `.npy`, `.npz` and `.safetensors` files that a stranger may have written."""

import math
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from .errors import HdccError
from .files import PathLike

MAX_ARRAYS = 256
MAX_BYTES = 1 << 30

_UNREADABLE = (
    ValueError,
    EOFError,
    RuntimeError,
    TypeError,
    AttributeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)


def read_array(path: PathLike) -> NDArray[Any]:
    """A `.npy` file, mapped, so that its size costs no memory."""
    try:
        return _with_bfloat16(np.asarray(np.lib.format.open_memmap(path, mode="r")))
    except _UNREADABLE as error:
        raise HdccError(f"{path} is not a readable .npy array of numbers: {error}") from None


def read_arrays(
    path: PathLike, skip: Collection[str] = (), texts: Collection[str] = ()
) -> dict[str, NDArray[Any]]:
    """The named arrays of a file. In `.safetensors`, the `texts` may also be metadata."""
    if Path(path).suffix.lower() == ".hdc":
        raise HdccError(f"{path} is a compiled artifact; this needs the mesh that it came from")
    is_safetensors = Path(path).suffix.lower() == ".safetensors"
    try:
        return _read_safetensors(path, skip, texts) if is_safetensors else _read_npz(path, skip)
    except HdccError as error:
        raise HdccError(f"{path}: {error}") from None
    except FileNotFoundError:
        raise
    except (*_UNREADABLE, OSError) as error:
        kind = ".safetensors" if is_safetensors else ".npz"
        raise HdccError(f"{path} is not a readable {kind} file: {error}") from None


def bfloat16() -> Any:
    """Importing it also teaches NumPy the name. That takes longer than most commands do."""
    import ml_dtypes

    return ml_dtypes.bfloat16


def _with_bfloat16(array: NDArray[Any]) -> NDArray[Any]:
    """MLX saves bfloat16 as two raw bytes."""
    return array.view(bfloat16()) if array.dtype == np.dtype("V2") else array


def _read_npz(path: PathLike, skip: Collection[str]) -> dict[str, NDArray[Any]]:
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if m.filename.removesuffix(".npy") not in skip]
        if len(members) > MAX_ARRAYS:
            raise HdccError(f"it has {len(members)} arrays; the limit is {MAX_ARRAYS}")
        if sum(member.file_size for member in members) > MAX_BYTES:
            largest = max(members, key=lambda member: member.file_size)
            raise HdccError(
                f"{largest.filename.removesuffix('.npy')} unpacks to {largest.file_size:,} bytes; "
                f"the limit for a whole file is {MAX_BYTES:,}"
            )
        arrays = {}
        for member in members:
            key = member.filename.removesuffix(".npy")
            if key in arrays:
                raise HdccError(f"it holds {key} twice")
            with archive.open(member) as file:
                _check_header(file, key, member.file_size)
                file.seek(0)
                arrays[key] = _with_bfloat16(np.lib.format.read_array(file))
        return arrays


def _check_header(file: IO[bytes], key: str, size: int) -> None:
    old = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise HdccError(
            f"{key} is a pickled Python object, which hdcc never opens; "
            "save plain arrays, as np.savez(path, **weights) does"
        )
    if math.prod(shape) * max(dtype.itemsize, 1) > size:
        raise HdccError(f"{key} claims the shape {list(shape)}, but holds only {size:,} bytes")


def _read_safetensors(
    path: PathLike, skip: Collection[str], texts: Collection[str]
) -> dict[str, NDArray[Any]]:
    if Path(path).stat().st_size > MAX_BYTES:
        raise HdccError(f"the limit for a file is {MAX_BYTES:,} bytes")
    bfloat16()
    with safetensors.safe_open(path, framework="numpy") as file:
        arrays = {
            key: np.array(text) for key, text in (file.metadata() or {}).items() if key in texts
        }
        return arrays | {key: file.get_tensor(key) for key in set(file.keys()) - set(skip)}


def write_array(file: IO[bytes], array: NDArray[Any]) -> None:
    """As `np.save`, which on a full disk says only how many bytes it missed."""
    array = np.ascontiguousarray(array)
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.reshape(-1).view(np.uint8).data)
