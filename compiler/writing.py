"""Has a model write rows of text: a prompt, its continuation, and a new prompt where that ends."""

from collections.abc import Callable, Container, Sequence

import numpy as np
from numpy.typing import NDArray

from ..runtime import Model
from ..runtime.generation import Generation, Request, Scheduler
from .progress import track

Rows = list[list[int]]
Sampler = Callable[[Rows, int, list[int]], Sequence[int]]
"""It is given the rows, a position, and the numbers of the rows that end just before it. For each
of those, it gives the model's next token. It is called for every position in turn."""


def write_rows(
    prompts: Rows,
    length: int,
    sample: Sampler,
    stops: Container[int],
    restart: Callable[[int, int], list[int]],
    progress: bool = True,
) -> NDArray[np.int64]:
    """A row for each prompt. `restart(row, stop)` gives what takes the place of a stop token.

    All rows advance together, so that they share each pass over the weights.
    """
    rows, positions = [prompt[:length] for prompt in prompts], range(1, length)
    for position in track(positions, "Writing text") if progress else positions:
        due = [n for n, row in enumerate(rows) if len(row) == position]
        for n, token in zip(due, sample(rows, position, due), strict=True):
            rows[n] += restart(n, token)[: length - position] if token in stops else [token]
    return np.array(rows, np.int64)


class ScheduledSampler:
    """The `Sampler` of a compiled model. Each text of a row is a request to the generation loop."""

    def __init__(self, model: Model, seeds: Sequence[int], length: int) -> None:
        """There is a seed for each row."""
        self._model, self._seeds, self._length = model, seeds, length
        self._scheduler = Scheduler(model, len(seeds), cache_bytes=None)
        self._streams = [model.stream() for _ in seeds]
        self._replies: dict[int, Generation] = {}

    def __call__(self, rows: Rows, position: int, due: list[int]) -> list[int]:
        self._read_prompts(rows)
        for n in due:
            if n not in self._replies:
                self._replies[n] = self._submit(n, rows[n])
        for reply, _ in self._scheduler.step():
            if reply.error:
                raise reply.error
        return [self._replies[n].tokens[-1] for n in due]

    def _submit(self, n: int, row: list[int]) -> Generation:
        count, seed = self._length - len(row), self._seeds[n]
        request = Request.of(self._model, row, count, temperature=1.0, seed=seed, stop_tokens=())
        # A right guess would put this row ahead of the others.
        return self._scheduler.submit(request, self._streams[n], with_text=False, speculate=False)

    def _read_prompts(self, rows: Rows) -> None:
        """Ends the reply of each row that has a new prompt, and reads all but its last token.

        The scheduler would take several steps over a long prompt, while other rows ran ahead.
        """
        streams, tokens, lengths = [], [], []
        for n, (stream, row) in enumerate(zip(self._streams, rows, strict=True)):
            if unread := row[stream.position : -1]:
                if n in self._replies:
                    self._replies.pop(n).cancel()
                streams.append(stream)
                tokens += unread
                lengths.append(len(unread))
        if streams:
            self._model.advance(streams, tokens, lengths, last=True)
