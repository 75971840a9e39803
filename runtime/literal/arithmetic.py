"""The literal engine's arithmetic, as the specification reads. Every number here is an int64."""

import numpy as np
from numpy.typing import NDArray

from ..format.ir import MUTED, Integers
from .jit import jit, leading_zeros, popcount

Words = NDArray[np.int32]

NORMALISED_BITS = 40
TOO_LARGE = 1 << 62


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


@jit
def trimmed(values: Integers) -> Integers:
    flat = values.ravel()
    result = np.empty_like(flat)
    for i in range(len(flat)):
        result[i] = trim(flat[i])
    return result.reshape(values.shape)


@jit
def bind(a: Integers, b: Integers) -> Integers:
    result = np.empty_like(a)
    for token in range(len(a)):
        for channel in range(a.shape[1]):
            result[token, channel] = scale(a[token, channel], b[token, channel], -24)
    return result


@jit
def lag(a: Integers, ring: Words, position: int) -> Integers:
    result = np.empty_like(a)
    for token, channel in np.ndindex(a.shape):
        slot = (position + token) % len(ring)
        result[token, channel] = ring[slot, channel]
        ring[slot, channel] = a[token, channel]
    return result


@jit
def prefix_mean(a: Integers, memory: Words, position: int) -> Integers:
    result = np.empty_like(a)
    for token, channel in np.ndindex(a.shape):
        before = position + token
        total = memory[0, channel] * before + memory[1, channel] + a[token, channel]
        result[token, channel] = memory[0, channel] = mean = round_divide(total, before + 1)
        memory[1, channel] = total - mean * (before + 1)
    return result


@jit
def decay(a: Integers, memory: Words, shift: int) -> Integers:
    result = np.empty_like(a)
    for token, channel in np.ndindex(a.shape):
        memory[0, channel] += round_shift(a[token, channel] - memory[0, channel], shift)
        result[token, channel] = memory[0, channel]
    return result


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
def normalise(a: Integers, reference: Integers) -> Integers:
    result = np.zeros_like(a)
    for token in range(len(a)):
        row = reference[token]
        peak = trim(peak_of(row))
        if not peak:
            continue
        exponent = bit_length(peak) - 12
        squares = 0
        for channel in range(len(row)):
            coarse = round_shift(trim(row[channel]), exponent)
            squares += coarse * coarse
        reciprocal = round_divide(1 << 46, floor_square_root((squares << 22) // len(row)))
        for channel in range(a.shape[1]):
            value = scale(a[token, channel], reciprocal, -11 - exponent)
            result[token, channel] = min(max(value, -1 << NORMALISED_BITS), 1 << NORMALISED_BITS)
    return result


@jit
def token_exponent(peak: int, bits: int) -> int:
    exponent = 0
    while round_shift(peak, exponent) >= 1 << (bits - 1):
        exponent += 1
    return exponent


@jit
def narrow(
    a: Integers, centres: Integers, gains: Integers, bits: int, escape: int
) -> tuple[Integers, Integers]:
    """The operand, each row ending in its exponent; and each token's number of bits."""
    tokens, width = a.shape
    result, widths = np.empty((tokens, width + 1), np.int64), np.empty(tokens, np.int64)
    centred = np.empty(width, np.int64)
    for token in range(tokens):
        row, operand = a[token], result[token]
        for c in range(width):
            value = trim((trim(row[c]) << (gains[c] & 15)) - centres[c])
            centred[c] = 0 if gains[c] == MUTED else value
        peak = peak_of(centred)
        widths[token] = 16 if 0 <= escape < token_exponent(peak, bits) else bits
        operand[width] = exponent = token_exponent(peak, widths[token])
        for c in range(width):
            operand[c] = round_shift(centred[c], exponent)
    return result, widths


@jit
def operand_planes(elements: Integers, bits: int) -> Integers:
    """One token's two's-complement bit-planes, as [plane, word], lowest bits first."""
    planes = np.zeros((bits, (len(elements) + 63) // 64), np.int64)
    for word in range(planes.shape[1]):
        group = elements[64 * word : 64 * word + 64]
        for plane in range(bits):
            packed = 0
            for bit in range(len(group)):
                packed |= (group[bit] >> plane & 1) << bit
            planes[plane, word] = packed
    return planes


@jit
def count_shared_bits(operand_plane: Integers, weight_plane: Integers, counts: Integers) -> None:
    """popcount(operand & weights), for every row. `weight_plane` is [word, row]."""
    for row in range(len(counts)):
        counts[row] = 0
    for word in range(len(operand_plane)):
        operand = operand_plane[word]
        for row in range(len(counts)):
            counts[row] += popcount(operand & weight_plane[word, row])


@jit
def accumulate(operand: Integers, weights: Integers) -> Integers:
    """Each row's sum over plane pairs. A top plane counts as negative."""
    sums, counts = np.zeros(weights.shape[2], np.int64), np.empty(weights.shape[2], np.int64)
    for j in range(len(weights)):
        for i in range(len(operand)):
            count_shared_bits(operand[i], weights[j], counts)
            negative = (i == len(operand) - 1) != (j == len(weights) - 1)
            for row in range(len(sums)):
                sums[row] += (-counts[row] if negative else counts[row]) << (i + j)
    return sums


@jit
def project(
    operand: Integers,
    widths: Integers,
    weights: Integers,
    multipliers: Integers,
    exponents: Integers,
    addend: Integers,
) -> Integers:
    result = np.empty_like(addend)
    for token in range(len(operand)):
        sums = accumulate(operand_planes(operand[token, :-1], widths[token]), weights)
        exponent = operand[token, -1]
        for row in range(len(sums)):
            rescaled = scale(sums[row], multipliers[row], exponent + exponents[row])
            result[token, row] = trim(rescaled + addend[token, row])
    return result


# The float boundary works on bit patterns, so the float environment cannot reach it.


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
