"""Everything that the literal engine computes, as named signals. See docs/guide/porting.md."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from ..errors import HdccError
from ..feeds import Tokens
from ..format.ir import Operation
from ..format.model_file import Role
from ..literal.engine import LiteralEngine
from ..literal.model import LiteralModel
from ..literal.step import Notes, Signal, signal_name
from ..model import Model
from ..program import Program
from ..rows import FLOAT32, Q24, Rows, as_sequences, to_q24

CHUNK_WORDS = 1 << 21

Noted = list[tuple[Signal, Rows]]
"""One token's signals, in the order in which it computes them."""


class Tracer(ABC):
    """The signals of one program, on one array of inputs."""

    digest: str
    operations: Sequence[Operation]
    leading: tuple[int, ...]
    """The axes before a token's: [tokens] or [batch, tokens]."""

    @abstractmethod
    def tokens(self) -> Iterator[Noted]:
        """The signals of each token, one sequence after another."""

    @abstractmethod
    def any_token(self) -> Noted:
        """The signals of some token, to learn their names and shapes from."""

    @cached_property
    def signals(self) -> list[Signal]:
        return [signal for signal, _ in self.any_token()]

    def tables(self) -> Iterator[tuple[Signal, Rows]]:
        """What the artifact stores for each operation, which is the same for every token."""
        for index, op in enumerate(self.operations):
            for key, _, axes in op.description.tables:
                table, name = op.tables[key], signal_name(index, op, f"stored_{key}")
                sizes = axes(op, [self.operations[argument] for argument in op.arguments])
                yield Signal(name, sizes, 8 * table.itemsize, table.dtype.kind == "i"), table

    def chunks(self) -> Iterator[tuple[int, dict[str, Rows]]]:
        """Each signal for a few tokens at a time, with the first one's index among all tokens."""
        step = max(1, CHUNK_WORDS // sum(signal.size for signal in self.signals))
        tokens, length = self.tokens(), self.leading[-1]
        for sequence in range(self.leading[0] if self.leading[1:] else 1):
            for first in range(0, length, step):
                count = min(step, length - first)
                chunk = {s.name: np.zeros((count, *s.shape), s.dtype) for s in self.signals}
                for token in range(count):
                    for signal, words in next(tokens):
                        chunk[signal.name][token] = words[0]
                yield sequence * length + first, chunk


class MeshTracer(Tracer):
    def __init__(self, program: Program, x: Rows, counts: bool = True) -> None:
        program.q24(x) if x.dtype == Q24 else program(x)  # refuses a bad value, with its place
        self.digest, self.operations = program.digest, program.artifact.operations
        self.leading = x.shape[:-1] or (1,)
        self._program, self._engine = program, LiteralEngine(program.artifact)
        self._sequences, self._counts = as_sequences(x), counts

    def tokens(self) -> Iterator[Noted]:
        for sequence in self._sequences:
            yield from self._sequence(sequence)

    def any_token(self) -> Noted:
        return next(self._sequence(np.zeros((1, self._program.width), self._sequences.dtype)))

    def _sequence(self, rows: Rows) -> Iterator[Noted]:
        stream, channels = self._program.stream(), {"channel": self._program.width}
        for x in rows[:, None]:
            floating = x.dtype != Q24
            x = x.astype(FLOAT32) if floating else x
            y = np.empty_like(x)
            trial = stream.copy()
            self._engine.run_rows([trial.state], x, [1], y, 0)
            u = to_q24(x, self._program.artifact.exponent) if floating else x
            notes = Notes([(Signal("input", channels, 64), u)], self._counts)
            update = self._engine.values(stream.state, u, notes)[-1]
            notes.signals.append((Signal("output", channels, 64), u + update))
            if floating:
                notes.around(x.view(np.int32), y.view(np.int32))
            yield notes.signals


class StageTracer(Tracer):
    """One stage of a whole model, on the rows that the stages before it make of some tokens."""

    def __init__(self, model: Model, stage: int, tokens: Tokens, counts: bool = True) -> None:
        model(tokens, last=True)  # refuses what the model cannot take
        roles = [listed.role for listed in model.file.listed]
        first, end = roles.index(Role.ENTRY), len(roles) - roles.count(Role.EXPERT)
        if stage not in range(first, end):
            raise HdccError(f"the stages that run are {first} to {end - 1}, not {stage}")
        self._engine = LiteralModel(model.file, model.context, lambda saved: None)
        self.digest, self.operations = model.digest, self._engine.artifact(stage).operations
        self.leading = (len(tokens),)
        self._stage, self._tokens, self._counts = stage, tokens, counts
        self._logits = np.empty((int(roles[stage] is Role.HEAD), model.vocabulary), FLOAT32)

    def tokens(self) -> Iterator[Noted]:
        cache = self._engine.new_cache()
        cache.reserve(len(self._tokens))
        for token in self._tokens[:, None]:
            notes = Notes([], self._counts)
            self._engine.run(cache, token, self._logits, notes={self._stage: notes})
            yield notes.signals

    def any_token(self) -> Noted:
        return next(self.tokens())


def tracer_for(target: Program | Model, x: Rows, stage: int | None, counts: bool) -> Tracer:
    if isinstance(target, Program):
        if stage is not None:
            raise HdccError("--stage is for a whole model: a mesh is one program")
        return MeshTracer(target, x, counts)
    if x.ndim != 1:
        raise HdccError(f"a model is traced on one sequence of token ids, not {list(x.shape)}")
    first_block = [listed.role for listed in target.file.listed].index(Role.ENTRY) + 1
    return StageTracer(target, first_block if stage is None else stage, x, counts)
