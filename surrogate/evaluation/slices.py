"""The parts of a model's use that a mean over ordinary passages hides, each scored apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..hosts import Host, Tokens
from ..text.passages import Passages, tokens_of
from .comparison import Comparison
from .held_out import ScoredText
from .protocol import Protocol
from .scores import Scores
from .statistics import paired, summarise

PROMPTS_FROM_A_PASSAGE = 2
SHORT_PROMPT = 8
RECALLED_TOKENS = 64
SHORTEST_LONG_PASSAGE = 32
KIND_LABELS = {"languages": "other languages", "chat": "chats"}
FIGURES = ("kl", "kl_interval", "agreement", "agreement_interval")


@dataclass(frozen=True)
class Slice:
    key: str
    label: str
    scores: Scores
    first: int
    """The first position that was scored."""
    written: bool
    """Whether the model wrote the text, or some of it."""


def score_slices(
    comparison: Comparison, text: ScoredText, scores: Scores, protocol: Protocol
) -> dict[str, dict[str, Any]]:
    """The figures of each slice. The first is the scored text itself, whose `scores` are given."""
    keys = [key for key in comparison.running if key != "native"]
    first = protocol.tokens - protocol.positions
    slices = [Slice("text", "the scored text", scores, first, text.given is None)]
    if protocol.slices:
        slices += _starts(comparison, keys, text, protocol.seed)
        slices += _long_passage(comparison, keys, text, protocol)
        if text.given is not None:
            scores = comparison.score(text.written, protocol.positions, keys)
        for kind in dict.fromkeys(text.kinds):
            part = scores.part(np.array(text.kinds) == kind)
            slices.append(Slice(kind, KIND_LABELS.get(kind, kind), part, first, True))
    return {one.key: _describe(one, keys, protocol.seed) for one in slices}


def _starts(
    comparison: Comparison, keys: Sequence[str], text: ScoredText, seed: int
) -> Iterator[Slice]:
    """Position 0, and the few after it. Where a tokenizer opens every text with a BOS, position 0
    is that one token, and a prompt of one token ends after it.
    """
    start_tokens, passages, written = (
        comparison.host.start_tokens,
        text.passages,
        text.given is None,
    )
    own = passages.tokens[:, len(start_tokens) :]
    places = np.random.default_rng(seed).integers(
        own.shape[1], size=(len(own), PROMPTS_FROM_A_PASSAGE)
    )
    picked = np.take_along_axis(own, places, 1).ravel().tolist()
    prompts = np.array([[*start_tokens, token] for token in picked])
    groups = passages.groups.repeat(PROMPTS_FROM_A_PASSAGE)
    if start_tokens:
        scores = comparison.score(_one_passage(prompts[0, :1]), 1, keys)
        yield Slice("position-0", "position 0", scores, 0, written)
    scores = comparison.score(Passages(prompts, groups, []), 1, keys)
    yield Slice("first-token", "prompts of one token", scores, len(start_tokens), written)

    short = Passages(passages.tokens[:, : len(start_tokens) + SHORT_PROMPT], passages.groups, [])
    if (scored := short.tokens.shape[1] - prompts.shape[1]) > 0:
        scores = comparison.score(short, scored, keys)
        yield Slice("short-prompt", "short prompts", scores, prompts.shape[1], written)


def _long_passage(
    comparison: Comparison, keys: Sequence[str], text: ScoredText, protocol: Protocol
) -> Iterator[Slice]:
    """The second half of one long passage. It ends by repeating its first tokens, which only a
    model that still reads that far back can predict.
    """
    host = comparison.host
    length = min(protocol.long_tokens, host.context or protocol.long_tokens)
    if length < SHORTEST_LONG_PASSAGE:
        return
    recalled, half, start = min(RECALLED_TOKENS, length // 8), length // 2, len(host.start_tokens)
    tokens, written = _joined(host, text, length)
    tokens[-recalled:] = tokens[start : start + recalled]
    scores = comparison.score(_one_passage(tokens), length - half, keys)
    body, end = (
        scores.part(positions=slice(-recalled)),
        scores.part(positions=slice(-recalled, None)),
    )
    yield Slice("long", "a long passage", body, half, written)
    distance = length - recalled - start
    yield Slice("recall", f"recall from {distance:,} tokens back", end, length - recalled, written)


def _joined(host: Host, text: ScoredText, length: int) -> tuple[Tokens, bool]:
    """`length` tokens of the given articles, the longest first, and then of the written passages;
    and whether any of those were needed. Too little text is repeated.
    """
    body: list[int] = []
    start = len(host.start_tokens)
    wanted = length - start
    for article in sorted(text.given or (), key=lambda a: 0 if a.section else -len(a.text)):
        if len(body) < wanted:
            tokens = tokens_of(host, article, length)
            body += tokens[start:] if tokens[:start] == host.start_tokens else tokens
    filling = text.written.tokens[:, start:].ravel().tolist()
    return np.array([*host.start_tokens, *np.resize(body + filling, wanted)], np.int64), len(
        body
    ) < wanted


def _one_passage(tokens: Tokens) -> Passages:
    return Passages(tokens[None], np.zeros(1, np.int64), [])


def _describe(one: Slice, keys: Sequence[str], seed: int) -> dict[str, Any]:
    figures = summarise(one.scores, seed)
    passages, positions = one.scores.rows["joint"].kl.shape
    found = {
        "label": one.label,
        "written_by_model": one.written,
        "passages": passages,
        "positions": [one.first, one.first + positions - 1],
        "rows": {key: {name: figures[key][name] for name in FIGURES} for key in keys},
    }
    if "skip" not in keys:
        return found
    own, skip = figures["joint"]["kl"], figures["skip"]["kl"]
    return found | {
        "of_skip": own / skip if skip > 0 else None,
        "minus_skip": paired(one.scores, "joint", "skip", seed),
    }
