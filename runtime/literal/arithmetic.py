"""The specification's numbers: rounding, trimming and scaling. Every one here is an int64."""

from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..format.ir import Integers
from .jit import jit, leading_zeros

Words = NDArray[np.int32]

TOO_LARGE = 1 << 62
SATURATION = 1 << 56
"""What `activate` and `attend` hold their results to."""


@jit
def bit_length(n: int) -> int:
    return 64 - leading_zeros(abs(n))


@jit
def round_shift(n: int, shift: int) -> int:
    """n / 2^shift, to nearest, ties to even. A negative shift multiplies, exactly."""
    down = min(max(shift, 0), 63)
    half = (1 << max(down - 1, 0)) if down else 0
    size = abs(n)
    size = (size + max(half - 1 + (size >> down & 1), 0) * (down > 0)) >> down
    return (-size if n < 0 else size) << min(max(-shift, 0), 63)


@jit
def round_divide(n: int, divisor: int) -> int:
    quotient, remainder = divmod(n, divisor)
    return quotient + (2 * remainder + (quotient & 1) > divisor)


@jit
def split(n: int) -> tuple[int, int]:
    """trim(n), as a significand and a power of two."""
    excess = max(bit_length(n) - 24, 0)
    return round_shift(n, excess), excess


@jit
def trim(n: int) -> int:
    """n, rounded to 24 significant bits."""
    significand, excess = split(n)
    return significand << excess


@jit
def scale(a: int, b: int, exponent: int) -> int:
    """round(trim(trim(a) * trim(b)) * 2^exponent), or +-2^62 if that is larger."""
    (left, left_excess), (right, right_excess) = split(a), split(b)
    product = trim(left * right)
    exponent += left_excess + right_excess
    if bit_length(product) + exponent > 62:
        return TOO_LARGE * ((product > 0) - (product < 0))
    return round_shift(product, -exponent)


def trimmed(values: Integers) -> Integers:
    return _trim_each(flat(values)).reshape(values.shape)


def scaled(a: Integers, b: ArrayLike, exponent: ArrayLike) -> Integers:
    """`scale` of each entry of `a`, with the others broadcast to its shape."""
    others = (flat(np.broadcast_to(given, a.shape)) for given in (b, exponent))
    return _scale_each(flat(a), *others).reshape(a.shape)


def flat(values: ArrayLike) -> Integers:
    """One array type for numba to compile for, whatever the layout and the flags."""
    return np.require(values, np.int64, ("C_CONTIGUOUS", "ALIGNED", "WRITEABLE")).reshape(-1)


@jit
def _trim_each(values: Integers) -> Integers:
    result = np.empty_like(values)
    for i in range(len(values)):
        result[i] = trim(values[i])
    return result


@jit
def _scale_each(a: Integers, b: Integers, exponents: Integers) -> Integers:
    result = np.empty_like(a)
    for i in range(len(a)):
        result[i] = scale(a[i], b[i], exponents[i])
    return result


def inverse(n: int) -> tuple[int, int]:
    """1 / n to 24 significant bits: a significand, and the power of two that divides it."""
    shift = n.bit_length() + 23
    return round(Fraction(1 << shift, n)), shift


@jit
def peak_of(row: Integers) -> int:
    peak = 0
    for channel in range(len(row)):
        peak = max(peak, abs(row[channel]))
    return peak


@jit
def floor_square_root(n: int) -> int:
    root = 0
    for bit in range(31, -1, -1):
        if root + (1 << bit) <= n // (root + (1 << bit)):
            root += 1 << bit
    return root


@jit
def root_mean_square(row: Integers, exponent: int, added: int) -> int:
    """In units of 2^(exponent - 11), of channels that are rounded to units of 2^exponent."""
    squares = 0
    for value in row:
        coarse = round_shift(trim(value), exponent)
        squares += coarse * coarse
    return floor_square_root((squares << 22) // len(row) + added)


@jit
def token_exponent(peak: int, bits: int) -> int:
    exponent = 0
    while round_shift(peak, exponent) >= 1 << (bits - 1):
        exponent += 1
    return exponent
