"""Calls and streams: what a program and a chain of programs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .errors import HdccError, InputError
from .fast.native import ffi
from .permits import IN_USE, Permit, holding
from .rows import FLOAT32, BadValue, Rows, as_rows, as_sequences, check_lengths, check_out, explain

State = Any
"""A pointer to one sequence's state."""

STATE_TYPE = ffi.typeof("char[]")


class Runner(ABC):
    width: int
    fresh_state: bytes

    @abstractmethod
    def run_rows(self, states: Sequence[State], x: Rows, lengths: Sequence[int], y: Rows) -> None:
        """Advance each state over its rows of `x`, into `y`. Both are packed and apart."""

    @abstractmethod
    def save_state(self, state: State) -> bytes: ...

    @abstractmethod
    def restore_state(self, saved: bytes, state: State) -> None: ...

    def shortcut(self, state: State, x: Any, out: Any) -> Rows | None:
        """The result of a plain float32 call by the shortest way, or None to take the long one."""
        return None

    def __call__(self, x: ArrayLike, out: Rows | None = None) -> Rows:
        """Run [tokens, width] or [batch, tokens, width] from a fresh state, giving float32."""
        y = self.shortcut(ffi.NULL, x, out)
        return self._from_fresh(as_rows(x, self.width), out) if y is None else y

    def q24(self, u: ArrayLike, out: Rows | None = None) -> Rows:
        """The all-integer entry: int64 in units of `scale / 2^24`, in and out."""
        return self._from_fresh(as_rows(u, self.width, integers=True), out)

    def stream(self, saved: bytes | None = None) -> "Stream":
        """A fresh stream, or the one whose `save()` gave `saved`."""
        stream = Stream(self, self.fresh_state)
        if saved is not None:
            self.restore_state(bytes(memoryview(saved)), stream.state)
        return stream

    def advance(
        self,
        streams: Sequence["Stream"],
        x: ArrayLike,
        lengths: Sequence[int],
        out: Rows | None = None,
        q24: bool = False,
    ) -> Rows:
        """Advance each stream by its length, in one pass over the weights.

        `x` holds their rows one after another. After an error, no stream has moved.
        """
        rows = as_rows(x, self.width, integers=q24)
        check_lengths(rows, lengths, len(streams))
        for stream in streams:
            if stream.runner is not self and stream.runner.fresh_state != self.fresh_state:
                raise InputError("a stream belongs to another program")

        def run() -> Rows:
            memories = [stream.memory[:] for stream in streams]
            try:
                return self._run([stream.state for stream in streams], rows, lengths, out)
            except BaseException:
                for stream, before in zip(streams, memories, strict=True):
                    stream.memory[:] = before
                raise

        return holding([stream.permit for stream in streams], run)

    def _from_fresh(self, x: Rows, out: Rows | None) -> Rows:
        batch, tokens, _ = as_sequences(x).shape
        size = len(self.fresh_state)
        memory = ffi.from_buffer(bytearray(self.fresh_state) * batch)
        return self._run([memory + i * size for i in range(batch)], x, [tokens] * batch, out)

    def _run(self, states: list[State], x: Rows, lengths: Sequence[int], out: Rows | None) -> Rows:
        if out is None:
            y = np.empty(x.shape, x.dtype if x.dtype.kind == "i" else FLOAT32)
        else:
            check_out(out, x)
            direct = out.flags.c_contiguous and out.dtype.isnative
            apart = direct and not np.may_share_memory(x, out)
            y = out if apart else np.empty(x.shape, out.dtype.newbyteorder("="))
        rows = x.reshape(-1, self.width)
        try:
            self.run_rows(states, rows, lengths, y.reshape(rows.shape))
        except BadValue as bad:
            raise explain(bad, rows, lengths) from None
        if out is None or out is y:
            return y
        out[...] = y
        return out


class Stream:
    """One sequence, which keeps its state between calls. An error leaves it as it was."""

    __slots__ = ("memory", "permit", "runner", "state")

    def __init__(self, runner: Runner, state: bytes | bytearray) -> None:
        self.runner = runner
        self.memory = bytearray(state)
        self.state = ffi.from_buffer(STATE_TYPE, self.memory)
        self.permit: Permit = [None]

    def __call__(self, x: ArrayLike, out: Rows | None = None) -> Rows:
        """The outputs of the next tokens, [tokens, width]."""
        permit = self.permit
        try:  # This is `holding`, without a call that would cost as much as a token does.
            del permit[0]
        except IndexError:
            raise HdccError(IN_USE) from None
        try:
            y = self.runner.shortcut(self.state, x, out)
        finally:
            permit.append(None)
        return self._advance(x, out, False) if y is None else y

    def q24(self, u: ArrayLike, out: Rows | None = None) -> Rows:
        """The same, all in Q24."""
        return self._advance(u, out, True)

    def _advance(self, x: ArrayLike, out: Rows | None, q24: bool) -> Rows:
        rows = as_rows(x, self.runner.width, integers=q24)
        if rows.ndim == 3 and len(rows) != 1:
            raise InputError(f"a stream is one sequence, not {len(rows)}: see advance()")
        packed = rows.reshape(-1, self.runner.width)
        if out is None:
            return self.runner.advance([self], packed, [len(packed)], None, q24).reshape(rows.shape)
        check_out(out, rows)
        self.runner.advance([self], packed, [len(packed)], out.reshape(packed.shape), q24)
        return out

    @property
    def position(self) -> int:
        """How many tokens it has taken."""
        return int.from_bytes(self.memory[20:24], "little")

    def copy(self) -> "Stream":
        """Any number of threads may copy a stream that none is advancing."""
        if not self.permit:
            raise HdccError(IN_USE)
        return Stream(self.runner, self.memory[:])  # no other thread runs until this is sliced

    def save(self) -> bytes:
        """Bytes for `program.stream(saved)`, in any process and either engine."""
        steady = self.copy()
        return self.runner.save_state(steady.state)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stream":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.runner.stream, (self.save(),)
