"""The kernels of `products.py`, for AVX-512: packing, and a tile of sums in registers.

A matrix is packed as [panel, step, lane] of 32-bit words, where a lane is a row of the left matrix
or a column of the right one. A word is one float32, or two bfloat16 that are neighbours in the sum.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import NDArray

from ...runtime.literal.jit import jit
from .ops import Singles

Words = NDArray[np.uint32]

LANES, TILE_ROWS, TILE_COLUMNS = 16, 8, 32
STEPS_AT_ONCE = 384
"""So many steps of a block of the right matrix stay in the L2 cache."""


def can_run() -> bool:
    """Whether numba compiles for a CPU that has the bfloat16 product."""
    target: Any = cpu_target
    return "+avx512bf16" in target.target_context.codegen().magic_tuple()[2].split(",")


@jit
def _word(bits: Words, lane: int, step: int, rough: bool) -> np.uint32:
    if not rough:
        return np.uint32(bits[lane, step])
    low = (bits[lane, 2 * step] + 0x8000) >> 16
    high = (bits[lane, 2 * step + 1] + 0x8000) >> 16 if 2 * step + 1 < bits.shape[1] else 0
    return np.uint32(low & 0xFFFF | high << 16)


@jit
def pack(bits: Words, packed: Words, rough: bool) -> None:
    """`bits` are float32's, as [lane, term]. They are read in runs, whichever way they lie."""
    panels, steps, width = packed.shape
    if bits.strides[1] <= bits.strides[0]:
        for panel in range(panels):
            for start in range(0, steps, 64):
                for lane in range(min(width, len(bits) - panel * width)):
                    for step in range(start, min(start + 64, steps)):
                        packed[panel, step, lane] = _word(bits, panel * width + lane, step, rough)
        return
    for start in range(0, steps, 4):
        for panel in range(panels):
            for step in range(start, min(start + 4, steps)):
                for lane in range(min(width, len(bits) - panel * width)):
                    packed[panel, step, lane] = _word(bits, panel * width + lane, step, rough)


def _tile(instruction: str) -> Callable[..., None]:
    """`(left, right, steps, sums, stride)` adds to a tile. All but `steps` are addresses or bytes.

    The instruction is assembly, since each version of LLVM types the bfloat16 intrinsic anew.
    """
    floats, index = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64)
    places = [(row, at) for row in range(TILE_ROWS) for at in range(0, 4 * TILE_COLUMNS, 4 * LANES)]

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        binding.initialize_native_asmparser()
        left, right, steps, sums, stride = arguments

        def pointer(base: Any, count: Any, size: Any, offset: int, kind: Any) -> Any:
            address = builder.add(builder.add(base, builder.mul(count, size)), index(offset))
            return builder.inttoptr(address, kind.as_pointer())

        outputs = [pointer(sums, index(row), stride, at, floats) for row, at in places]
        held = [cgutils.alloca_once_value(builder, floats(None)) for _ in places]
        for output in outputs:
            fetch = ir.FunctionType(ir.VoidType(), [output.type])
            builder.asm(fetch, "prefetcht0 ($0)", "r", [output], True)
        with cgutils.for_range(builder, steps) as loop:
            for (row, at), total in zip(places, held, strict=True):
                one = pointer(left, loop.index, index(4 * TILE_ROWS), 4 * row, floats.element)
                first = builder.insert_element(floats(None), builder.load(one), index(0))
                zeros = ir.VectorType(ir.IntType(32), LANES)(None)
                many = pointer(right, loop.index, index(4 * TILE_COLUMNS), at, floats)
                factors = builder.shuffle_vector(first, first, zeros), builder.load(many, align=4)
                kind = ir.FunctionType(floats, [floats] * 3)
                given = [*factors, builder.load(total)]
                added = builder.asm(kind, f"{instruction} $2, $1, $0", "=v,v,v,0", given, False)
                builder.store(added, total)
        for output, total in zip(outputs, held, strict=True):
            added = builder.fadd(builder.load(output, align=4), builder.load(total))
            builder.store(added, output, align=4)

    def typed(context: Any, left: Any, right: Any, steps: Any, sums: Any, stride: Any) -> Any:
        return numba.void(*[numba.int64] * 5), generate

    tile: Callable[..., None] = intrinsic(typed)
    return tile


_rough_tile, _exact_tile = _tile("vdpbf16ps"), _tile("vfmadd231ps")


@jit
def multiply(left: Words, right: Words, sums: Singles, top: int, first: int, rough: bool) -> None:
    """Adds the product of some panels to `sums`, from row `top` and column `first` on."""
    steps, stride = left.shape[1], sums.strides[0]
    for start in range(0, steps, STEPS_AT_ONCE):
        count = min(STEPS_AT_ONCE, steps - start)
        for i in range(len(left)):
            for j in range(len(right)):
                a = np.int64(left.ctypes.data) + 4 * TILE_ROWS * (i * steps + start)
                b = np.int64(right.ctypes.data) + 4 * TILE_COLUMNS * (j * steps + start)
                corner = (top + i * TILE_ROWS) * stride + 4 * (first + j * TILE_COLUMNS)
                if rough:
                    _rough_tile(a, b, count, np.int64(sums.ctypes.data) + corner, stride)
                else:
                    _exact_tile(a, b, count, np.int64(sums.ctypes.data) + corner, stride)
