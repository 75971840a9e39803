"""The largest mesh whose compiled artifact keeps a budget."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgpack

from ...compiler import Mesh
from ...compiler.mesh.features import CLASSIC, FORMS, Shapes
from ...compiler.mesh.pipeline import RECORD_ALLOWANCE
from ...runtime.errors import HdccError
from ...runtime.format.ir import MAX_WIDTH

GATED_BITS = {"E": 5, "G": 4, "V": 4, "M": 4, "C": 4, "D": 5}
ENDS_SHARE = 0.46
"""Of a gated mesh's bytes, for its encoder and decoder."""
GATES_PER_MEMORY = 4
SIDE_PATH_SHARE = 0.005
CLASSIC_SIDE_PATH_SHARE = 0.15
"""Left for the compiler's wide paths. A mesh that was not trained for its bits needs more."""
BYTES_PER_MATRIX = 480
"""Its operations, and the padding of their tables."""


@dataclass(frozen=True)
class Size:
    shapes: Shapes
    bits: Mapping[str, int]

    @property
    def rank(self) -> int:
        return self.shapes["E"][0]

    @property
    def bytes(self) -> int:
        """Of the compiled weights: bit-planes, a scale for each row, a centre for each column."""
        total = sum(4 * shape[0] for shape in self.shapes.values() if len(shape) == 1)
        for key, bits in self.bits.items():
            rows, columns = self.shapes[key]
            total += rows * (bits * math.ceil(columns / 8) + 2) + 3 * columns + BYTES_PER_MATRIX
        gathers = 4 * self.shapes["m"][0] if "m" in self.shapes else 0
        return total + 4 * self.rank + gathers


def default_budget(width: int) -> int:
    """One square matrix in bfloat16."""
    return 2 * width * width


def size_within(features: str, blank: Mesh, budget: int, rank: int | None = None) -> Size:
    """`blank` has the width, and the provenance that the artifact must hold too."""
    d = blank.width
    record = len(msgpack.packb(blank.record(blank.digest()))) + len(blank.model or "")
    spare = CLASSIC_SIDE_PATH_SHARE if features in CLASSIC else SIDE_PATH_SHARE
    fixed = record + RECORD_ALLOWANCE + 256
    room = budget * (1 - spare) - fixed

    def largest(make: Callable[[int], Size], most: int, room: float) -> int:
        """From 1. A multiple of what the kernels like, unless that gives up a sixth."""
        n = max(1, bisect_right(range(1, most + 1), room, key=lambda n: make(n).bytes))
        return next(
            n // step * step for step in (64, 32, 16, 8, 4, 1) if n >= 6 * step or step == 1
        )

    def linear(r: int, bits: int = GATED_BITS["E"]) -> Size:
        return Size(FORMS["normalised"].shapes({"E": (r, d)}), {"E": bits, "D": bits})

    def classic(r: int) -> Size:
        shapes = dict(FORMS[features].shapes({"E": (r, d), "C": (r,)}))
        return Size(shapes, dict.fromkeys("ECD", 8))

    def gated(r: int, memories: int, gates: int) -> Size:
        given = {"E": (r, d), "G": (gates, r), "M": (memories, r)}
        return Size(FORMS["gated"].shapes(given), GATED_BITS)

    if features in CLASSIC:
        size = classic(rank or largest(classic, d, room))
    elif features == "normalised":
        r = rank or largest(linear, d, room)
        size = linear(r, max(n for n in range(2, 9) if n == 2 or linear(r, n).bytes <= room))
    else:
        r = rank or largest(linear, d, room * ENDS_SHARE)
        most = MAX_WIDTH // (GATES_PER_MEMORY + 2)
        memories = largest(lambda m: gated(r, m, GATES_PER_MEMORY * m), most, room)
        steps = 16 if memories >= 16 else 1
        gates = range(steps, MAX_WIDTH - memories, steps)
        fitting = bisect_right(gates, room, key=lambda h: gated(r, memories, h).bytes)
        size = gated(r, memories, gates[max(0, fitting - 1)])
    if size.bytes > room:
        raise HdccError(
            f"a {features} mesh of rank {size.rank} needs a budget of at least "
            f"{math.ceil((size.bytes + fixed) / (1 - spare)):,} bytes, not {budget:,} "
            f"({record:,} of them record its model and articles)"
        )
    return size
