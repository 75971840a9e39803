"""What a mesh remembers of one sequence, in a form that can be shared, forked and truncated.

A `History` never changes, so beams and copied caches share one. A rounded decay cannot be undone:
to truncate it, we go back to a snapshot of the stream and run the inputs since then again.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import HdccError

PADDING, TOKEN, FIRST_TOKEN = 0, 1, 2
TokenKinds = NDArray[np.int8]
"""One of the three values above for each position. `None` in its place means all `TOKEN`."""

SNAPSHOT_INTERVAL = 32
"""While decoding, a snapshot is kept every so many tokens, so a truncation replays no more."""


class Step(NamedTuple):
    """The inputs of one call, in the model's own type."""

    previous: "Step | None"
    start: int
    snapshot: Any
    """The stream as it was at `start`, or None."""
    rows: NDArray[Any]
    kinds: TokenKinds | None
    held: int
    """Bytes of rows here and in all earlier steps."""


class History:
    __slots__ = ("last", "length", "stream")

    def __init__(self, stream: Any = None, length: int = 0, last: Step | None = None) -> None:
        self.stream = stream
        """The mesh's stream, or None before the first call. It is copied, and never advanced."""
        self.length = length
        self.last = last

    def __deepcopy__(self, memo: object) -> "History":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle would follow the chain of steps by recursion, so it gets them as a list."""
        steps = [step._replace(previous=None) for step in self.steps()]
        return _chained, (self.stream, self.length, steps)

    @property
    def nbytes(self) -> int:
        return self.last.held if self.last else 0

    def steps(self) -> Iterator[Step]:
        """Latest first."""
        step = self.last
        while step is not None:
            yield step
            step = step.previous

    def then(
        self, stream: Any, rows: NDArray[Any], kinds: TokenKinds | None, truncatable: bool
    ) -> "History":
        """The history after `rows`, which left the stream as `stream`."""
        start, last = self.length, self.last
        if not truncatable:
            return History(stream, start + len(rows))
        due = last is None or len(rows) > 1 or len(last.rows) > 1 or start % SNAPSHOT_INTERVAL == 0
        held = rows.nbytes + (last.held if last else 0)
        step = Step(last, start, self.stream if due else None, rows.copy(), kinds, held)
        return History(stream, start + len(rows), step)

    def truncated(self, program: Any, length: int) -> "History":
        """The history as it was after `length` positions."""
        if length >= self.length:
            return self
        if length <= 0:
            return History()
        again: list[Step] = []
        for step in self.steps():
            if step.start <= length:
                again.insert(0, step)
                if step.snapshot is not None or step.start == 0:
                    break
        else:
            raise HdccError("this cache cannot be truncated: its recurrent blocks keep no history")
        base, count = History(step.snapshot, step.start, step.previous), length - step.start
        if count == 0:
            return base
        rows = np.concatenate([s.rows for s in again])[:count]
        kinds = np.concatenate(
            [np.full(len(s.rows), TOKEN, np.int8) if s.kinds is None else s.kinds for s in again]
        )[:count]
        _, (stream,) = advance(program, [base], rows.astype(np.float32)[None], kinds[None])
        return base.then(stream, rows, kinds, truncatable=True)


def _chained(stream: Any, length: int, steps: list[Step]) -> History:
    last = None
    for step in reversed(steps):
        last = step._replace(previous=last)
    return History(stream, length, last)


def check_batch(histories: Sequence[History], batch: int) -> None:
    if len(histories) != batch:
        raise HdccError(f"the cache holds {len(histories)} sequences, and the input has {batch}")


def advance(
    program: Any, histories: Sequence[History], x: NDArray[np.float32], kinds: TokenKinds | None
) -> tuple[NDArray[np.float32], list[Any]]:
    """The output for `x`, [batch, tokens, width], and each row's stream after it.

    Padding comes out as it went in, and the mesh never sees it.
    """
    batch, tokens, width = x.shape
    check_batch(histories, batch)
    streams = [program.stream() if p.stream is None else p.stream.copy() for p in histories]
    if kinds is None:
        if batch == 1:
            return streams[0](x[0])[None], streams
        y = program.advance(streams, x.reshape(-1, width), [tokens] * batch)
        return y.reshape(x.shape), streams

    real = kinds != PADDING
    documents, lengths = [], []
    for row in range(batch):
        own = kinds[row, real[row]]
        edges = [0, *np.flatnonzero(own == FIRST_TOKEN).tolist(), len(own)]
        documents += [streams[row], *(program.stream() for _ in edges[2:])]
        lengths += [end - start for start, end in pairwise(edges)]
        streams[row] = documents[-1]
    y = x.copy()
    y[real] = program.advance(documents, x[real], lengths)
    return y, streams
