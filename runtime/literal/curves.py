"""The two kinds of table that stand for smooth functions: stored curves, and softmax's 2^-x."""

import numpy as np

from ..format.ir import Integers
from .arithmetic import scaled, trimmed

HALVING_BITS = 12
HALVING_STARTS = np.array([
    16776704, 16065427, 15384305, 14732061, 14107470, 13509360, 12936607, 12388138,
    11862921, 11359972, 10878347, 10417140, 9975488, 9552560, 9147563, 8759736,
])  # fmt: skip
HALVING_SLOPES = np.array([
    2778, 2661, 2548, 2440, 2336, 2237, 2142, 2052, 1965, 1881, 1802, 1725, 1652, 1582, 1515, 1451,
])  # fmt: skip


def curve_at(curve: Integers, places: Integers, shift: int) -> Integers:
    """A curve of 16 cubic pieces, each 2^shift long. `curve` is [term, piece], constants first."""
    pieces, along = places >> shift, places & ((1 << shift) - 1)
    *terms, total = trimmed(curve)[:, pieces]
    for term in reversed(terms):
        total = trimmed(scaled(total, along, -shift) + term)
    return np.asarray(total)


def curve_of_size(curve: Integers, a: Integers, shift: int) -> Integers:
    """The curve at the magnitude of `a`, or at its own end if that comes first."""
    return curve_at(curve, np.minimum(np.abs(a), (16 << shift) - (1 << shift - 20)), shift)


def power(distance: Integers) -> Integers:
    """About 2^24 times 2^-x, where x is the fraction of `distance`, in units of 2^-12."""
    piece = distance >> 8 & 15
    return np.asarray(HALVING_STARTS[piece] - HALVING_SLOPES[piece] * (distance & 255))


def shifted_down(n: Integers, by: Integers) -> Integers:
    return np.asarray(n >> np.minimum(by, 63))
