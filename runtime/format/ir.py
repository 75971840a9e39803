"""The IR: a list of operations, each of which defines one value. See docs/spec/arithmetic.md.

`DESCRIPTIONS` has a row for each operation. The literal engine runs it from the file of its name in
`literal/ops`. Its range rule is in C alone, since the C library is the one validator.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FRACTION_BITS = 24
MAX_WIDTH = 1 << 16
MAX_ARGUMENTS = 8
MAX_GAIN = 15
MAX_KEY_WIDTH, MAX_TAPS = 256, 16
MAX_ROUTES, MAX_CHOSEN = 1024, 64
MUTED = 255
"""In place of a gain: the channel counts as zero."""
NO_ESCAPE = -1
ROW_EXPONENTS = (-100, 24)
STRANDS = 4

Integers = NDArray[np.int64]


class Opcode(IntEnum):
    INPUT = 0
    CONSTANT = 1
    GATHER = 2
    CONCATENATE = 3
    ADD = 4
    CLIP = 5
    RELU = 6
    BIND = 7
    LAG = 8
    PREFIX_MEAN = 9
    DECAY = 10
    NORMALISE = 11
    FIRST = 12
    NARROW = 13
    PROJECT = 14
    RMS_NORM = 15
    HADAMARD = 16
    QUANTISE = 17
    ACTIVATE = 18
    POSITION = 19
    ROPE = 20
    ATTEND = 21
    DELTA_RULE = 22
    CONVOLVE = 23
    SPLINE = 24
    PROJECT_TRELLIS = 25
    ROUTE = 26
    EXPERTS = 27
    STATE_SPACE = 28


PROJECTIONS = (Opcode.PROJECT, Opcode.PROJECT_TRELLIS)


class Type(Enum):
    Q32 = "q32"
    Q64 = "q64"
    ACTIVATION = "activation"


Axes = dict[str, int]
"""The names and sizes of an array's axes."""


class Table(NamedTuple):
    """One array of an operation's blob. Its axes follow from the operation and its arguments."""

    name: str
    dtype: str
    axes: Callable[["Operation", Sequence["Operation"]], Axes] = lambda op, _: {"channel": op.width}


class Description(NamedTuple):
    result: Type | None
    """None for the common type of the arguments: q32 if they all are, and otherwise q64."""
    parameters: tuple[str, ...] = ()
    tables: tuple[Table, ...] = ()
    state_rows: Callable[["Operation"], int] | None = None
    history: Callable[["Operation", Sequence["Operation"]], tuple[str, int]] | None = None
    """In a model, the type and the number of the words that it keeps of each token. A state with
    no history is carried."""
    needs_model: bool = False


def _memory(parameters: tuple[str, ...], rows: Callable[["Operation"], int]) -> Description:
    return Description(Type.Q32, parameters, (), rows, lambda op, _: ("<i4", op.width))


def _in_model(result: Type, parameters: tuple[str, ...], *tables: Table) -> Description:
    return Description(result, parameters, tables, needs_model=True)


def _like_argument(op: "Operation", given: Sequence["Operation"]) -> Axes:
    return {"channel": given[0].width}


def _keys_and_values(op: "Operation", given: Sequence["Operation"]) -> tuple[str, int]:
    key_heads = given[1].width * op.parameters["heads"] // op.width
    words = 2 * (key_heads + given[1].width)
    return ("i1", words + key_heads) if op.parameters["bytes"] else ("<i2", words)


def _planes(op: "Operation", given: Sequence["Operation"]) -> Axes:
    return {"row": op.width, "plane": op.parameters["bits"], "byte": (given[0].width + 7) // 8}


def _strands(op: "Operation", given: Sequence["Operation"]) -> Axes:
    size = given[0].width // (16 * STRANDS) * op.parameters["half_bits"]
    return {"row": op.width, "byte": size, "strand": STRANDS}


ROW_STEPS = Table("multipliers", "u1"), Table("exponents", "i1")
CURVE = Table("curve", "<i4", lambda *_: {"term": 4, "piece": 16})
BINDING_MEMORY = Description(
    Type.Q64,
    ("heads", "key_heads", "key_width", "epsilon_root"),
    state_rows=lambda op: 1 + op.parameters["key_width"],
)

DESCRIPTIONS = {
    Opcode.INPUT: Description(Type.Q64),
    Opcode.CONSTANT: Description(Type.Q64, ("shift",), (Table("values", "<i4"),)),
    Opcode.GATHER: Description(None, (), (Table("indices", "<u2"),)),
    Opcode.CONCATENATE: Description(None),
    Opcode.ADD: Description(None),
    Opcode.CLIP: Description(Type.Q32, ("bits",)),
    Opcode.RELU: Description(None),
    Opcode.BIND: Description(Type.Q64),
    Opcode.LAG: _memory(("tokens",), lambda op: op.parameters["tokens"]),
    Opcode.PREFIX_MEAN: _memory((), lambda _: 2),
    Opcode.DECAY: _memory(("shift",), lambda _: 1),
    Opcode.NORMALISE: Description(Type.Q64),
    Opcode.FIRST: Description(None),
    Opcode.NARROW: Description(
        Type.ACTIVATION,
        ("bits", "centre_shift", "escape"),
        (Table("centres", "<i2"), Table("gains", "u1")),
    ),
    Opcode.PROJECT: Description(Type.Q64, ("bits",), (*ROW_STEPS, Table("planes", "u1", _planes))),
    Opcode.RMS_NORM: _in_model(Type.Q64, ("group", "centred", "epsilon_root")),
    Opcode.HADAMARD: _in_model(
        Type.Q64,
        ("levels", "gain_shift", "centre_shift", "bits"),
        Table("gains", "<i4", _like_argument),
        Table("centres", "<i4", _like_argument),
    ),
    Opcode.QUANTISE: _in_model(Type.ACTIVATION, ("bits", "escape")),
    Opcode.ACTIVATE: _in_model(Type.Q64, ("shift",), CURVE),
    Opcode.POSITION: _in_model(
        Type.Q64,
        ("rows", "shift"),
        Table("values", "<i2", lambda op, _: {"row": op.parameters["rows"], "channel": op.width}),
    ),
    Opcode.ROPE: _in_model(
        Type.Q64,
        ("group", "pairs"),
        CURVE,
        Table("frequencies", "<u4", lambda op, _: {"pair": op.parameters["pairs"]}),
    ),
    Opcode.ATTEND: Description(
        Type.Q64, ("heads", "window", "factor", "bytes"), history=_keys_and_values, needs_model=True
    ),
    Opcode.DELTA_RULE: BINDING_MEMORY,
    Opcode.CONVOLVE: Description(
        Type.Q64,
        ("taps", "shift"),
        (
            Table(
                "weights", "<i4", lambda op, _: {"tap": op.parameters["taps"], "channel": op.width}
            ),
        ),
        state_rows=lambda op: op.parameters["taps"] - 1,
        needs_model=True,
    ),
    Opcode.SPLINE: _in_model(
        Type.Q64, ("shift",), CURVE._replace(name="below"), CURVE._replace(name="above")
    ),
    Opcode.PROJECT_TRELLIS: _in_model(
        Type.Q64,
        ("half_bits",),
        *ROW_STEPS,
        Table("levels", "i1", lambda *_: {"term": 4, "entry": 16}),
        Table("strands", "u1", _strands),
    ),
    Opcode.ROUTE: _in_model(Type.Q64, ("chosen", "among_all")),
    Opcode.EXPERTS: _in_model(Type.Q64, ("first",)),
    Opcode.STATE_SPACE: BINDING_MEMORY,
}


@dataclass(frozen=True, eq=False)
class Operation:
    code: Opcode
    width: int
    arguments: tuple[int, ...]
    parameters: dict[str, int]
    tables: dict[str, NDArray[Any]]

    @property
    def name(self) -> str:
        return self.code.name.lower()

    @property
    def description(self) -> Description:
        return DESCRIPTIONS[self.code]

    @property
    def payload(self) -> int:
        return sum(
            self.tables[table.name].size * np.dtype(table.dtype).itemsize
            for table in self.description.tables
        )

    @property
    def state_rows(self) -> int:
        """How many rows of `width` 32-bit words it keeps for a sequence."""
        return self.description.state_rows(self) if self.description.state_rows else 0


def infer_types(operations: Sequence[Operation]) -> list[Type]:
    """Each value's type, found without the C library, so that a fault in either shows."""
    types: list[Type] = []
    for op in operations:
        all_q32 = all(types[argument] is Type.Q32 for argument in op.arguments)
        types.append(op.description.result or (Type.Q32 if all_q32 else Type.Q64))
    return types


def to_planes(weights: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Two's-complement bit-planes of a matrix, as [row, plane, byte], lowest bits first."""
    words = np.ascontiguousarray(weights.astype(np.int16))
    halves = [(words >> shift).astype(np.uint8) for shift in range(0, bits, 8)]
    planes = [
        np.packbits(halves[bit // 8] & (1 << bit % 8), axis=1, bitorder="little")
        for bit in range(bits)
    ]
    return np.stack(planes, axis=1)


def from_planes(planes: NDArray[np.uint8], width: int) -> NDArray[np.int16]:
    """The matrix, or the one row, that `to_planes` made these of."""
    *lower, weights = np.moveaxis(np.unpackbits(planes, -1, width, "little"), -2, 0)
    weights = -weights.astype(np.int16)
    for plane in reversed(lower):
        weights = 2 * weights + plane
    return np.asarray(weights)
