"""Running a row token by token, as a user would: what timing, continuations and replies share."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..hosts import Host, Tokens

Decoder = Callable[[Tokens], NDArray[np.float32]]
"""Takes the next tokens of some sequences, and gives the logits of each one's last token."""
Running = Callable[[], AbstractContextManager[Decoder]]
"""Opens a row for decoding, with an empty cache."""

LONGEST_PROMPT = 512


def in_host(host: Host, swap: Callable[[], AbstractContextManager[Any]] = nullcontext) -> Running:
    """The host's model, as it is inside the context that `swap` makes."""

    @contextmanager
    def running() -> Iterator[Decoder]:
        with swap():
            yield host.decoder()

    return running


def within_context(host: Host, tokens: Tokens, steps: int) -> tuple[Tokens, int]:
    """Prompts and a number of steps that fit in the model's context together."""
    context = host.context or LONGEST_PROMPT + steps
    steps = min(steps, context // 2)
    return tokens[:, : min(LONGEST_PROMPT, context - steps)], steps


def greedy(
    running: Running, prompts: Sequence[Sequence[int]], steps: int, stops: Collection[int] = ()
) -> list[list[int]]:
    """The likeliest tokens after each prompt: `steps` of them, or up to and with one of `stops`.

    The prompts run together without padding: a longer one is still read while the others write.
    """
    start = min(map(len, prompts))
    made: list[list[int]] = [[] for _ in prompts]

    def goes_on(tokens: list[int]) -> bool:
        return len(tokens) < steps and not (tokens and tokens[-1] in stops)

    with running() as step:
        column, place = np.array([prompt[:start] for prompt in prompts]), start
        while any(map(goes_on, made)):
            column = step(column).argmax(-1)[:, None]
            for prompt, tokens, token in zip(prompts, made, column, strict=True):
                if place < len(prompt):
                    token[0] = prompt[place]
                elif goes_on(tokens):
                    tokens.append(int(token[0]))
            place += 1
    return made


def parts_at(tokens: Sequence[int], native: Sequence[int]) -> int | None:
    """The first place where a row's tokens are not the native ones."""
    pairs = enumerate(zip(tokens, native, strict=False))
    return next((place for place, (own, theirs) in pairs if own != theirs), None)
