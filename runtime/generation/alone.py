"""One request through the generation loop, for callers that want a plain iterator."""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..model_stream import ModelStream, check_room
from .generation import Generation, Step
from .request import Request
from .scheduler import Scheduler

if TYPE_CHECKING:
    from ..model import Model


def run_alone(
    model: "Model", request: Request, stream: ModelStream | None = None, **options: bool
) -> tuple[Generation, Iterator[Step]]:
    """Nothing runs until the steps are asked for. An error is raised by the iterator.

    `options` are those of `Scheduler.submit`.
    """
    scheduler = Scheduler(model, 1, None)
    generation = scheduler.submit(request, stream, **options)

    def steps() -> Iterator[Step]:
        while scheduler.busy:
            for _, step in scheduler.step():
                if step.finish and generation.error:
                    raise generation.error
                yield step

    return generation, steps()


def check_not_cut(generation: Generation) -> None:
    """For a caller that set no limit, a reply that filled the context is an error."""
    if generation.finish_reason == "length":
        check_room(generation.model, len(generation.sequence), 1)


def tokens_before_stop(generation: Generation, steps: Iterator[Step]) -> Iterator[int]:
    """Those whose text ends before any stop string. Each waits until that is certain."""
    held: deque[tuple[int, int]] = deque()  # Each with the place where its text ends.
    unfinished: list[int] = []  # These end within a character, and so have no text yet.
    decoded = 0
    for step in steps:
        unfinished += [] if step.token is None else [step.token]
        if generation.decoded_bytes > decoded or step.finish:
            decoded = generation.decoded_bytes
            held += ((token, decoded) for token in unfinished)
            unfinished.clear()
        while held and held[0][1] <= generation.shown_bytes:
            yield held.popleft()[0]
