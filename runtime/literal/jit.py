"""numba, set up for the literal engine: a cache where one can be written, and two bit counts."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function: Function) -> Function:
    try:
        return cast(Function, numba.njit(function, cache=True, nogil=True))
    except RuntimeError:  # a read-only install with no home folder
        return cast(Function, numba.njit(function, nogil=True))


def _popcount(context: Any, word: Any) -> Any:
    return numba.int64(numba.int64), lambda _, builder, __, words: builder.ctpop(words[0])


def _leading_zeros(context: Any, word: Any) -> Any:
    zero_is_undefined = ir.Constant(ir.IntType(1), 0)
    return (
        numba.int64(numba.int64),
        lambda _, builder, __, words: builder.ctlz(words[0], zero_is_undefined),
    )


popcount: Callable[[int], int] = intrinsic(_popcount)
leading_zeros: Callable[[int], int] = intrinsic(_leading_zeros)
