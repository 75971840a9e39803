"""Large products of float32 matrices, which take most of a compile's time.

A `rough` product may round its factors to bfloat16, and still sums in float32. That is enough to
calibrate on, but not to measure against. Where the CPU has no bfloat16, NumPy does all the work.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from ...runtime.cores import available_cores
from . import product_kernels as kernels
from .ops import Array
from .product_kernels import TILE_COLUMNS, TILE_ROWS, Words

LEAST_SIDE, LEAST_PRODUCTS = 128, 1 << 26
"""A smaller product is left to NumPy, since packing its factors would cost too much."""
BLOCK = 384
"""A thread makes a square of so many rows and columns at a time."""
PACKED_TERMS = 1 << 23
"""About so much of the left matrix is packed at a time."""
CACHED_VALUES = 1 << 16


def bands(count: int, size: int) -> list[slice]:
    """Ranges of at most `size` rows, which together cover `count` of them."""
    return [slice(at, min(at + size, count)) for at in range(0, count, size)]


def cached_bands(rows: Array, values: int = CACHED_VALUES) -> Iterator[slice]:
    """Ranges of rows that are few enough for NumPy's temporary arrays to stay in the cache."""
    yield from bands(len(rows), max(values * len(rows) // max(rows.size, 1), 1))


class Multiplier:
    """Multiplies matrices by `right`, which it packs only once."""

    def __init__(self, right: Array, rough: bool = False) -> None:
        self._right, self._rough = right, rough
        self._packed: Words | None = None

    def __call__(self, left: Array, upper: bool = False) -> Array:
        """With `upper`, entries below the diagonal may be left as zeros."""
        right, rough = self._right, self._rough
        if not _suits_kernels(left, right):
            return left @ right
        if self._packed is None:
            self._packed = _packed(right.T, TILE_COLUMNS, rough)
        columns, rows = self._packed, -(-len(left) // TILE_ROWS) * TILE_ROWS
        sums = np.zeros((rows, len(columns) * TILE_COLUMNS), np.float32)

        def block(job: tuple[Words, int, int]) -> None:
            panels, top, first = job
            some = columns[first // TILE_COLUMNS : (first + BLOCK) // TILE_COLUMNS]
            kernels.multiply(panels, some, sums, top, first, rough)

        with ThreadPoolExecutor(count := threads()) as pool:
            for band in bands(len(left), max(PACKED_TERMS // len(right) // BLOCK, 1) * BLOCK):
                packed, tops = _packed(left[band], TILE_ROWS, rough), range(rows)[band][::BLOCK]
                shares = bands(len(packed), BLOCK // TILE_ROWS)
                jobs = [
                    (packed[panels], top, first)
                    for first in range(0, right.shape[1], BLOCK)
                    for top, panels in zip(tops, shares, strict=True)
                    if first >= top or not upper
                ]
                list(pool.map(block, jobs) if count > 1 else map(block, jobs))
        return np.ascontiguousarray(sums[: len(left), : right.shape[1]])


def product(left: Array, right: Array, rough: bool = False) -> Array:
    return Multiplier(right, rough)(left)


def gram(rows: Array, rough: bool = False) -> Array:
    """`rows.T @ rows`, for half of the work."""
    found = Multiplier(rows, rough)(rows.T, upper=True)
    for band in bands(len(found), BLOCK):
        found[band.stop :, band] = found[band, band.stop :].T
    return found


def threads() -> int:
    """As many as NumPy's own products would take."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked) if asked.isdecimal() and int(asked) else 1 << 16, _cores())


_cores, has_kernels = cache(available_cores), cache(kernels.can_run)


def _suits_kernels(left: Array, right: Array) -> bool:
    return (
        left.dtype == right.dtype == np.float32
        and left.shape[1:] == right.shape[:1]
        and min(len(left), *right.shape) >= LEAST_SIDE
        and len(left) * right.size >= LEAST_PRODUCTS
        and has_kernels()
    )


def _packed(lanes: Array, width: int, rough: bool) -> Words:
    """It begins on a cache line, so that no vector lies across two."""
    shape = -(-len(lanes) // width), -(-lanes.shape[1] // (1 + rough)), width
    room = np.empty(np.prod(shape) + 16, np.uint32)
    packed = room[-room.ctypes.data % 64 // 4 :][: len(room) - 16].reshape(shape)
    packed[-1] = 0
    kernels.pack(lanes.view(np.uint32), packed, rough)
    return packed
