"""Callers' arrays, checked and made into what the engines take: packed rows of a known type."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import InputError
from .format.artifact import Artifact

Rows = NDArray[Any]

FLOAT32 = np.dtype(np.float32)
Q24 = np.dtype(np.int64)
FLOAT_NAMES = ("float32", "bfloat16", "float16")
MAX_POSITION = 1 << 30


class BadValue(Exception):
    """An engine met a value that is not finite, or too large."""

    def __init__(self, sequence: int, token: int, channel: int, limit: float) -> None:
        self.sequence, self.token, self.channel, self.limit = sequence, token, channel, limit


def as_rows(x: ArrayLike, width: int, integers: bool = False) -> Rows:
    """`x`, contiguous, as Q24 or a float type that the engines read; float64 is rounded."""
    given = x if type(x) is np.ndarray else _as_array(x)
    if not 1 <= given.ndim <= 3 or given.shape[-1] != width:
        raise InputError(
            f"the input has shape {list(given.shape)}; "
            f"expected [tokens, {width}] or [batch, tokens, {width}]"
        )
    if integers:
        if given.dtype.kind not in "iu" or not np.can_cast(given.dtype, Q24):
            raise InputError(f"Q24 input is int64, not {given.dtype}")
        return np.ascontiguousarray(given, Q24)
    if given.dtype == FLOAT32 or (given.dtype.isnative and given.dtype.name in FLOAT_NAMES):
        return np.ascontiguousarray(given)
    if given.dtype.kind != "f":
        raise InputError(f"the input is {given.dtype}; expected floats (Q24 has its own entry)")
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(given, FLOAT32)


def _as_array(x: Any) -> Rows:
    """NumPy has no bfloat16 of its own, so a framework's comes as float32, which is exact."""
    if "bfloat16" in str(getattr(x, "dtype", "")) and not isinstance(x, np.ndarray):
        x = x.float() if hasattr(x, "float") else x.astype(x.__array_namespace__().float32)
    try:
        return np.asarray(x.detach() if hasattr(x, "detach") else x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the input is not an array of numbers on the CPU: {error}") from None


def as_sequences(rows: Rows) -> Rows:
    """One token, one sequence or a batch, as [sequences, tokens, width]."""
    return rows.reshape((1, 1, *rows.shape)[-3:])


def check_out(out: Rows, x: Rows) -> None:
    kinds = ("int64",) if x.dtype == Q24 else FLOAT_NAMES
    if not isinstance(out, np.ndarray) or out.shape != x.shape or out.dtype.name not in kinds:
        raise InputError(f"out must be a NumPy array of {' or '.join(kinds)}, {list(x.shape)}")
    if not out.flags.writeable:
        raise InputError("out is read-only")


def check_lengths(x: Rows, lengths: Sequence[int], streams: int) -> None:
    if x.ndim != 2 or len(lengths) != streams or sum(lengths) != len(x):
        raise InputError(
            f"{streams} streams need a length each, and their rows packed as [tokens, width]; "
            f"got {len(lengths)} lengths that sum to {sum(lengths)}, and shape {list(x.shape)}"
        )
    if min(lengths, default=0) < 0:
        raise InputError("a length is negative")


def input_limit(artifact: Artifact, x: Rows) -> float:
    """The largest magnitude that the program takes, in the units of `x`."""
    return 2.0 ** (artifact.input_bits + (0 if x.dtype == Q24 else artifact.exponent - 24))


def explain(bad: BadValue, x: Rows, lengths: Sequence[int]) -> InputError:
    value = x[sum(lengths[: bad.sequence]) + bad.token, bad.channel]
    where = f"sequence {bad.sequence}, " if len(lengths) > 1 else ""
    return InputError(
        f"the input at {where}token {bad.token}, channel {bad.channel} is {value}; "
        f"it must be finite, and at most {bad.limit:.10g} in magnitude"
    )


def to_q24(x: ArrayLike, exponent: int) -> NDArray[np.int64]:
    """Finite floats as Q24 at the scale 2^exponent, by one rounding."""
    return np.rint(np.ldexp(np.asarray(x, np.float64), 24 - exponent)).astype(Q24)
