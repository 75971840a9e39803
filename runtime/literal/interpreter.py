"""Takes a chunk of tokens through a program, one operation at a time."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..format.ir import Integers, Operation, Type, infer_types
from .arithmetic import Words, flat
from .step import Expert, Notes, QuantisedActivation, Step, Tables

Histories = Mapping[int, NDArray[Any]]
"""What each operation keeps of each token, by the operation's index."""


class Interpreter:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self.operations = operations
        self._state_ends = list(accumulate(op.state_rows * op.width for op in operations))
        self.state_words = self._state_ends[-1]
        self.histories = {
            index: op.description.history(op, [operations[i] for i in op.arguments])
            for index, op in enumerate(operations)
            if op.description.history
        }
        """The type and the number of the words that each operation keeps of a token, in a model."""
        self.carried = {
            index: slice(end - op.state_rows * op.width, end)
            for index, (op, end) in enumerate(zip(operations, self._state_ends, strict=True))
            if op.state_rows and index not in self.histories
        }
        """Where each state that has no history lies."""
        self._types = infer_types(operations)
        self._files = [import_module(f"{__package__}.ops.{op.name}") for op in operations]

    @cached_property
    def _tables(self) -> list[Tables]:
        """Made on the first run, since a stream's layout needs none of them."""
        made = [
            {key: table.astype(np.int64) for key, table in op.tables.items() if table.ndim < 3}
            for op in self.operations
        ]
        for op, file, tables in zip(self.operations, self._files, made, strict=True):
            if hasattr(file, "prepare"):
                file.prepare(op, tables)
        return made

    def run(
        self,
        u: Integers,
        position: int,
        state: Words,
        notes: Notes | None = None,
        histories: Histories | None = None,
        expert: Expert | None = None,
    ) -> list[Integers]:
        """Every operation's value. `state` and, in a model, the `histories` are advanced."""
        u, memories = flat(u).reshape(u.shape), self._memories(state)
        values: list[Integers] = []
        activations: dict[int, QuantisedActivation] = {}
        for index, op in enumerate(self.operations):
            kind, given = self._types[index], [values[argument] for argument in op.arguments]
            memory, history = memories[index], (histories or {}).get(index)
            tables = self._tables[index]
            step = Step(
                index,
                op,
                kind,
                tables,
                u,
                position,
                given,
                activations,
                memory,
                history,
                notes,
                expert,
            )
            if memory.size and history is not None:
                history[position : position + len(u)] = given[0]
            values.append(np.ascontiguousarray(self._files[index].run(step)))
            if kind is not Type.ACTIVATION:
                step.note("value", values[-1], ("channel",), 32 if kind is Type.Q32 else 64)
            if memory.size and notes is not None:
                step.note("state", memory[None].astype(np.int64), ("row", "channel"), 32)
        return values

    def replay(self, histories: Histories, position: int, state: Words) -> None:
        """Rebuilds each memory that has a history, from the first `position` rows of that."""
        for index, memory in enumerate(self._memories(state)):
            if memory.size and index in histories:
                memory[...] = 0
                op, rows = self.operations[index], histories[index][:position].astype(np.int64)
                step = Step(index, op, Type.Q32, {}, rows, 0, [rows], {}, memory, None, None)
                self._files[index].run(step)

    def _memories(self, state: Words) -> list[Words]:
        return [
            state[end - op.state_rows * op.width : end].reshape(-1, op.width)
            for op, end in zip(self.operations, self._state_ends, strict=True)
        ]
