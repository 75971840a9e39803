"""The largest mesh whose compiled artifact keeps a budget."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import msgpack

from ...compiler import Mesh
from ...compiler.mesh.features import CLASSIC, FORMS, Shapes
from ...compiler.mesh.pipeline import RECORD_ALLOWANCE
from ...runtime.errors import HdccError
from ...runtime.format.ir import MAX_WIDTH

GATED_BITS = {"E": 5, "G": 4, "V": 4, "M": 4, "C": 4, "D": 5}
ENDS_SHARE = 0.48
"""A gated mesh spends this share of its bytes on its encoder and decoder."""
GATES_PER_MEMORY = 4
SIDE_PATH_SHARE = 0.005
CLASSIC_SIDE_PATH_SHARE = 0.15
"""These shares of a budget are left for the outliers that the compiler keeps at 16 bits."""
HEADER_BYTES = 256
BYTES_PER_MATRIX = 480
"""Each matrix also needs so many bytes for its operations and the padding of their tables."""
FIRST_TOKEN_RANKS = (1, 2, 4, 8, 16, 32)
FIRST_TOKEN_SHARE, LEAST_FIRST_TOKEN_SHARE = 1 / 24, 1 / 6
"""The most of a budget for the first token's path, and for that path at its lowest rank."""


@dataclass(frozen=True)
class MeshSize:
    shapes: Shapes
    bits: Mapping[str, int]

    @property
    def rank(self) -> int:
        return self.shapes["E"][0]

    @property
    def bytes(self) -> int:
        """The size of the compiled weights."""
        total = sum(4 * shape[0] for shape in self.shapes.values() if len(shape) == 1)
        for key, bits in self.bits.items():
            rows, columns = self.shapes[key]
            total += _matrix_bytes(rows, columns, bits)
        gathers = 4 * self.shapes["m"][0] if "m" in self.shapes else 0
        return total + 4 * self.rank + gathers


def default_budget(width: int) -> int:
    """One square matrix in bfloat16."""
    return 2 * width * width


def first_token_bytes(width: int, rank: int) -> int:
    """`P` and `Q` at 8 bits, with their biases and the operations that single out the token."""
    if not rank:
        return 0
    matrices = _matrix_bytes(rank, width, 8) + _matrix_bytes(width, rank, 8)
    return matrices + 4 * width + 8 * rank + BYTES_PER_MATRIX


def first_token_ranks(width: int, budget: int) -> list[int]:
    """The ranks of the first token's path that the budget can afford, lowest first."""
    lowest, *higher = FIRST_TOKEN_RANKS
    if first_token_bytes(width, lowest) > LEAST_FIRST_TOKEN_SHARE * budget:
        return []
    most = FIRST_TOKEN_SHARE * budget
    return [lowest, *(r for r in higher if r <= width and first_token_bytes(width, r) <= most)]


def size_within(
    features: str, blank: Mesh, budget: int, rank: int | None = None, first_token_rank: int = 0
) -> MeshSize:
    """`blank` has the width, and the provenance that the artifact must hold too."""
    if features not in SIZERS:
        raise HdccError(f"hdcc cannot size a {features} mesh: only {', '.join(SIZERS)}")
    record = len(msgpack.packb(blank.record(blank.digest()))) + len(blank.model or "")
    spare = CLASSIC_SIDE_PATH_SHARE if features in CLASSIC else SIDE_PATH_SHARE
    fixed = record + RECORD_ALLOWANCE + HEADER_BYTES
    fixed += first_token_bytes(blank.width, first_token_rank)
    room = budget * (1 - spare) - fixed
    size = SIZERS[features](blank.width, room, rank)
    if size.bytes > room:
        raise HdccError(
            f"a {features} mesh of rank {size.rank} needs a budget of at least "
            f"{math.ceil((size.bytes + fixed) / (1 - spare)):,} bytes, not {budget:,} "
            f"({record:,} of them record its model and articles)"
        )
    return size


def _matrix_bytes(rows: int, columns: int, bits: int) -> int:
    """Bit-planes, a scale for each row, and a centre and a gain for each column."""
    return rows * (bits * math.ceil(columns / 8) + 2) + 3 * columns + BYTES_PER_MATRIX


def _largest(make: Callable[[int], MeshSize], most: int, room: float) -> int:
    """The largest side, from 1, at which `make` fits in `room`.

    It is rounded down to a multiple that suits the kernels, unless that gives up a sixth of it.
    """
    n = max(1, bisect_right(range(1, most + 1), room, key=lambda n: make(n).bytes))
    return next(n // step * step for step in (64, 32, 16, 8, 4, 1) if n >= 6 * step or step == 1)


def _linear(width: int, rank: int, bits: int = GATED_BITS["E"]) -> MeshSize:
    return MeshSize(FORMS["normalised"].shapes({"E": (rank, width)}), {"E": bits, "D": bits})


def _classic_size(features: str, width: int, room: float, rank: int | None) -> MeshSize:
    def size(r: int) -> MeshSize:
        shapes = FORMS[features].shapes({"E": (r, width), "C": (r,)})
        return MeshSize(shapes, dict.fromkeys("ECD", 8))

    return size(rank or _largest(size, width, room))


def _normalised_size(width: int, room: float, rank: int | None) -> MeshSize:
    r = rank or _largest(partial(_linear, width), width, room)
    fitting = [bits for bits in range(2, 9) if _linear(width, r, bits).bytes <= room]
    return _linear(width, r, max(fitting, default=2))


def _gated_size(width: int, room: float, rank: int | None) -> MeshSize:
    r = rank or _largest(partial(_linear, width), width, room * ENDS_SHARE)

    def size(memories: int, gates: int) -> MeshSize:
        given = {"E": (r, width), "G": (gates, r), "M": (memories, r)}
        return MeshSize(FORMS["gated"].shapes(given), GATED_BITS)

    most = MAX_WIDTH // (GATES_PER_MEMORY + 2)
    memories = _largest(lambda m: size(m, GATES_PER_MEMORY * m), most, room)
    step = 16 if memories >= 16 else 1
    gates = range(step, MAX_WIDTH - memories, step)
    fitting = bisect_right(gates, room, key=lambda count: size(memories, count).bytes)
    return size(memories, gates[max(0, fitting - 1)])


SIZERS: dict[str, Callable[[int, float, int | None], MeshSize]] = {
    "gated": _gated_size,
    "normalised": _normalised_size,
    **{features: partial(_classic_size, features) for features in CLASSIC},
}
"""For each feature set with matrices: its size, from the width, the room and any given rank."""
