"""Takes a chunk of tokens through a program, one operation at a time."""

from collections.abc import Sequence
from importlib import import_module
from typing import Final

import numpy as np

from ..format.ir import Integers, Operation, Type, infer_types
from .arithmetic import Words
from .step import Notes, Operand, Step

PLAIN: Final = ("C_CONTIGUOUS", "ALIGNED", "WRITEABLE")
"""One array type for numba to compile for, whatever the caller's flags."""


class Interpreter:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self.operations = operations
        self.state_words = sum(op.state_rows * op.width for op in operations)
        self._types = infer_types(operations)
        self._files = [import_module(f"{__package__}.ops.{op.name}") for op in operations]
        self._tables = [
            {key: table.astype(np.int64) for key, table in op.tables.items() if table.ndim < 3}
            for op in operations
        ]
        for op, file, tables in zip(operations, self._files, self._tables, strict=True):
            if hasattr(file, "prepare"):
                file.prepare(op, tables)

    def run(
        self, u: Integers, position: int, state: Words, notes: Notes | None = None
    ) -> list[Integers]:
        """Every operation's value. `state` has the memories, in order, and is advanced."""
        u = np.require(u, np.int64, PLAIN)
        values: list[Integers] = []
        operands: dict[int, Operand] = {}
        for index, op in enumerate(self.operations):
            kind, given = self._types[index], [values[argument] for argument in op.arguments]
            size = op.state_rows * op.width
            memory, state = state[:size].reshape(-1, op.width), state[size:]
            tables = self._tables[index]
            step = Step(index, op, kind, tables, u, position, given, operands, memory, notes)
            values.append(np.ascontiguousarray(self._files[index].run(step)))
            if kind is not Type.OPERAND:
                step.note("value", values[-1], ("channel",), 32 if kind is Type.Q32 else 64)
            if size:
                step.note("state", memory[None].astype(np.int64), ("row", "channel"), 32)
        return values
