"""The tokens that a compile calibrates and probes on, which the model writes itself."""

from itertools import cycle, islice

import numpy as np

from ...runtime import HdccError, Model
from ...runtime.text.vocabulary import Text
from ..prompts import Prompts, mixed
from ..writing import ScheduledSampler, write_rows
from .native import Ids

PROMPTS = 96
KV_CACHE_BYTES, LEAST_TOGETHER = 1 << 29, 16
"""Passages are written together as far as their caches fit, and enough to keep the engine busy."""


def prompts_as_tokens(
    text: Text | None, prompts: Prompts, vocabulary: int, seed: int
) -> list[list[int]]:
    """A broad mix of prompts, as tokens. With no tokenizer, they are drawn at random."""
    drawn = np.random.default_rng(seed).integers(vocabulary, size=(PROMPTS, 8)).tolist()
    if text is None:
        return list(drawn)
    chosen = mixed(prompts, PROMPTS, seed, chat=text.template is not None)
    requests = [[{"role": "user", "content": own}] for kind, own in chosen if kind == "chat"]
    try:
        chats = iter(text.encode_chats(requests) if requests else ())
    except HdccError:  # A template that refuses these does not keep the model from compiling.
        chats = (text.encode(request[0]["content"]) for request in requests)
    encoded = [next(chats) if kind == "chat" else text.encode(own) for kind, own in chosen]
    known = [[token for token in tokens if token < vocabulary] for tokens in encoded]
    return [tokens or otherwise for tokens, otherwise in zip(known, drawn, strict=True)]


def laid_end_to_end(prompts: list[list[int]], count: int, length: int) -> Ids:
    """`count` rows, each of which begins as a text does."""
    following, rows = cycle(prompts), [list[int]() for _ in range(count)]
    for row in rows:
        while len(row) < length:
            row += next(following)
    return np.array([row[:length] for row in rows])


def written_by(model: Model, prompts: list[list[int]], count: int, length: int, seed: int) -> Ids:
    """Where the model ends a text, the next prompt follows its stop token."""
    following, stops = cycle(prompts), model.text.stop_tokens
    seeds, written = range(seed * count, (seed + 1) * count), []
    most = max(KV_CACHE_BYTES // (length * model.bytes_per_token or 1), LEAST_TOGETHER)
    for own in np.array_split(seeds, -(-count // most)):
        sampler, firsts = ScheduledSampler(model, own.tolist(), length), islice(following, len(own))
        written.append(
            write_rows([*firsts], length, sampler, stops, lambda _, stop: [stop, *next(following)])
        )
    return np.vstack(written)
