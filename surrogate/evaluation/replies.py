"""A chat model's whole replies, before and after: whether they end, their length and repetition."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ...compiler.progress import track
from ..hosts import Host
from .decoding import Running, greedy, parts_at
from .protocol import REQUESTS, Protocol

PHRASE = 4
"""Repetition is counted in runs of so many tokens."""


def reply_greedily(
    host: Host, models: Mapping[str, Running], protocol: Protocol
) -> dict[str, Any] | None:
    """None if the model has no chat template, or a context with no room for any request."""
    if not host.template:
        return None
    prompts = {
        request: host.encode_chat([{"role": "user", "content": request}], reply=True)
        for request in REQUESTS[: protocol.replies]
    }
    if host.context:
        prompts = {key: ids for key, ids in prompts.items() if len(ids) <= host.context // 2}
    if not prompts:
        return None
    room = (host.context or 0) - max(map(len, prompts.values()))
    steps = min(protocol.reply_tokens, room) if host.context else protocol.reply_tokens
    made = {
        key: greedy(models[key], list(prompts.values()), steps, host.stop_tokens)
        for key in track(models, "Replying")
    }
    replies = {
        key: [_describe(host, *pair) for pair in zip(own, made["native"], strict=True)]
        for key, own in made.items()
    }
    return {
        "most_tokens": steps,
        "rows": {
            key: {
                "ended": sum(reply["ended"] for reply in own),
                "tokens": fmean(reply["tokens"] for reply in own),
                "repetition": fmean(reply["repetition"] for reply in own),
            }
            for key, own in replies.items()
        },
        "requests": [
            {"request": request, "rows": {key: own[n] for key, own in replies.items()}}
            for n, request in enumerate(prompts)
        ],
    }


def repetition(tokens: Sequence[int]) -> float:
    """The share of the runs of `PHRASE` tokens that have come before. A loop is near 1."""
    runs = [tuple(tokens[at : at + PHRASE]) for at in range(len(tokens) - PHRASE + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def _describe(host: Host, tokens: list[int], native: list[int]) -> dict[str, Any]:
    ended = tokens[-1] in host.stop_tokens
    words = tokens[:-1] if ended else tokens
    return {
        "text": host.tokenizer.decode(words),
        "ended": ended,
        "tokens": len(words),
        "repetition": repetition(words),
        "parts_at": parts_at(tokens, native),
    }
