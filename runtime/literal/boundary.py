"""Floats and Q24, in and out. It works on bit patterns, so no float environment can reach it."""

import numpy as np

from ..format.ir import Integers
from .arithmetic import TOO_LARGE, Words, bit_length, round_shift
from .jit import jit


@jit
def unpack_float(bits: int) -> tuple[int, int]:
    """A float32 as a signed integer and a power of two. NaN and infinity come out huge."""
    field, fraction = bits >> 23 & 0xFF, bits & 0x7FFFFF
    size = fraction | 0x800000 if field else fraction
    return -size if bits >> 31 & 1 else size, max(field, 1) - 150


@jit
def pack_float(n: int, exponent: int) -> int:
    """The float32 of trim(n) * 2^exponent, which is zero or a normal number."""
    excess = bit_length(n) - 24
    bits = ((exponent + excess + 149) << 23) + round_shift(abs(n), excess)
    return (bits | (n < 0) << 31) if n else 0


@jit
def rescale(n: int, shift: int) -> int:
    """round(n * 2^shift), or 2^62 if that is at least so large."""
    if n and (not -TOO_LARGE <= n <= TOO_LARGE or bit_length(n) + shift > 62):
        return TOO_LARGE
    return round_shift(n, -shift)


@jit
def from_floats(x: Words, exponent: int) -> Integers:
    u = np.empty(len(x), np.int64)
    for i in range(len(x)):
        significand, power = unpack_float(x[i])
        u[i] = rescale(significand, power + 24 - exponent)
    return u


@jit
def from_q24(given: Integers, shift: int) -> Integers:
    u = np.empty_like(given)
    for i in range(len(given)):
        u[i] = rescale(given[i], shift)
    return u


@jit
def to_floats(values: Integers, exponent: int) -> Words:
    y = np.empty(len(values), np.int32)
    for i in range(len(values)):
        y[i] = pack_float(values[i], exponent - 24)
    return y


@jit
def add_floats(x: Words, change: Words) -> Words:
    """IEEE addition, where `change` is +0 or far above the subnormal numbers."""
    y = np.empty_like(x)
    for i in range(len(x)):
        (a, a_power), (b, b_power) = unpack_float(x[i]), unpack_float(change[i])
        # Whatever lies over 30 bits below the larger term cannot change its rounding.
        power = max(a_power, b_power) - 30
        total = (a << max(a_power - power, 0)) + (b << max(b_power - power, 0))
        y[i] = pack_float(total, power) if b else (x[i] if a else 0)
    return y


def as_integers(words: Words) -> Integers:
    """The q64 values that a state holds as float32."""
    return from_floats(words.flatten(), 24).reshape(words.shape)


def as_floats(values: Integers) -> Words:
    return to_floats(values.flatten(), 24).reshape(values.shape)
