"""Everything that the literal engine computes, as named signals. See docs/guide/testing.md."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..format.ir import Integers, Opcode, Operation
from ..literal import arithmetic
from ..literal.engine import LiteralEngine
from ..program import Program, load
from ..rows import FLOAT32, Q24, Rows, as_sequences, to_q24
from ..stream import Stream

CHUNK_WORDS = 1 << 21


@dataclass(frozen=True)
class Signal:
    name: str
    axes: dict[str, int]
    """The names and sizes of one token's axes."""
    bits: int
    signed: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.axes.values())

    @property
    def size(self) -> int:
        return int(np.prod(self.shape, dtype=Q24))

    @property
    def dtype(self) -> np.dtype[np.integer]:
        size = next(size for size in (1, 2, 4, 8) if 8 * size >= self.bits)
        return np.dtype(f"<{'i' if self.signed else 'u'}{size}")


class Tracer:
    """The signals of one artifact on one array, in the order in which a token computes them."""

    def __init__(self, program: Program, x: Rows, counts: bool = True) -> None:
        program.q24(x) if x.dtype == Q24 else program(x)  # refuses a bad value, with its place
        self.program = load(program.data, "literal")
        assert isinstance(self.program.engine, LiteralEngine)
        self._engine = self.program.engine
        self._operations = program.artifact.operations
        self._sequences = as_sequences(x)
        self._counts = counts
        self.leading = x.shape[:-1] or (1,)
        """The axes before a token's: [tokens] or [batch, tokens]."""

        channels = {"channel": program.width}
        self.signals = [Signal("input", channels, 64)]
        for index, proof in enumerate(program.proofs()):
            self.signals += self._signals_of(index, proof.bits)
        self.signals.append(Signal("output", channels, 64))
        if x.dtype != Q24:
            self.signals.insert(0, Signal("input_float32", channels, 32, signed=False))
            self.signals.append(Signal("output_float32", channels, 32, signed=False))

    def _name(self, index: int, part: str) -> str:
        return f"{index:03}_{self._operations[index].name}_{part}"

    def _signals_of(self, index: int, bits: int) -> Iterator[Signal]:
        op = self._operations[index]
        if op.code is Opcode.NARROW:
            yield Signal(self._name(index, "bits"), {}, 8, signed=False)
            yield Signal(self._name(index, "exponent"), {}, 8, signed=False)
            yield Signal(self._name(index, "value"), {"channel": op.width}, _planes(op))
            axes = {"plane": _planes(op), "byte": (op.width + 7) // 8}
            yield Signal(self._name(index, "planes"), axes, 8, signed=False)
            return
        if op.code is Opcode.PROJECT:
            operand, weight_planes = self._operations[op.arguments[0]], op.parameters["bits"]
            axes = {
                "row": op.width,
                "operand plane": _planes(operand),
                "weight plane": weight_planes,
            }
            if self._counts:
                size = operand.width.bit_length()
                yield Signal(self._name(index, "counts"), axes, size, signed=False)
            yield Signal(self._name(index, "sums"), {"row": op.width}, 48)
        yield Signal(self._name(index, "value"), {"channel": op.width}, bits)
        if op.state_rows:
            yield Signal(
                self._name(index, "state"), {"row": op.state_rows, "channel": op.width}, 32
            )

    def tables(self) -> Iterator[tuple[Signal, Rows]]:
        """What the artifact stores for each operation, which is the same for every token."""
        for index, op in enumerate(self._operations):
            for key, table in op.tables.items():
                names = ("row", "plane", "byte") if key == "planes" else ("channel",)
                axes = dict(zip(names, table.shape, strict=True))
                name = self._name(index, f"stored_{key}")
                yield Signal(name, axes, 8 * table.itemsize, table.dtype.kind == "i"), table

    def chunks(self) -> Iterator[tuple[int, dict[str, Rows]]]:
        """Each signal for a few tokens at a time, with the first one's index among all tokens."""
        step = max(1, CHUNK_WORDS // sum(signal.size for signal in self.signals))
        for number, x in enumerate(self._sequences):
            stream = self.program.stream()
            for first in range(0, len(x), step):
                rows = x[first : first + step]
                chunk = {s.name: np.zeros((len(rows), *s.shape), s.dtype) for s in self.signals}
                for token in range(len(rows)):
                    for name, words in self._token(stream, rows[token : token + 1]):
                        chunk[name][token] = words
                yield number * len(x) + first, chunk

    def _token(self, stream: Stream, x: Rows) -> Iterator[tuple[str, Rows]]:
        u = x
        if x.dtype != Q24:
            x = x.astype(FLOAT32)
            u = to_q24(x, self.program.artifact.exponent)
            yield "input_float32", x[0].view(np.uint32)
            yield "output_float32", stream.copy()(x)[0].view(np.uint32)
        values, widths = self._engine.values_and_widths(stream.state, u)
        yield "input", u[0]
        yield "output", u[0] + values[-1][0]

        memory = np.frombuffer(stream.memory, "<i4")
        at = len(memory) - sum(op.state_rows * op.width for op in self._operations)
        planes: dict[int, Integers] = {}
        for index, op in enumerate(self._operations):
            row = values[index][0]
            parts = {"value": row[: op.width]}
            if op.code is Opcode.NARROW:
                planes[index] = arithmetic.operand_planes(row[:-1], widths[index][0])
                stored = planes[index].view(np.uint8)[:, : (op.width + 7) // 8]
                parts |= {"bits": widths[index][0], "exponent": row[-1]}
                parts["planes"] = _padded(stored, _planes(op))
            elif op.code is Opcode.PROJECT:
                operand, weights = planes[op.arguments[0]], self._engine.tables[index]["planes"]
                parts["sums"] = arithmetic.accumulate(operand, weights)
                if self._counts:
                    most = _planes(self._operations[op.arguments[0]])
                    parts["counts"] = _padded(_counts(operand, weights), most).transpose(2, 0, 1)
            elif op.state_rows:
                parts["state"] = memory[at : at + op.state_rows * op.width].reshape(-1, op.width)
                at += parts["state"].size
            yield from ((self._name(index, part), words) for part, words in parts.items())


def _planes(narrow: Operation) -> int:
    """The most planes that a token of this operand can have."""
    return 16 if narrow.parameters["escape"] >= 0 else narrow.parameters["bits"]


def _padded(table: Rows, planes: int) -> Rows:
    """With zeros for the planes that this token does not have."""
    return np.concatenate([table, np.zeros((planes - len(table), *table.shape[1:]), table.dtype)])


def _counts(operand: Integers, weights: Integers) -> Integers:
    counts = np.empty((len(operand), len(weights), weights.shape[2]), Q24)
    for i, j in np.ndindex(counts.shape[:2]):
        arithmetic.count_shared_bits(operand[i], weights[j], counts[i, j])
    return counts
