"""What each row writes after the first half of a passage."""

from collections.abc import Mapping
from typing import Any

from ...compiler.progress import track
from ..hosts import Host, Tokens
from .decoding import Running, greedy, parts_at, within_context

CONTINUED_TOKENS = 32


def continue_greedily(
    host: Host, models: Mapping[str, Running], beginnings: Tokens
) -> list[dict[str, Any]]:
    """Each row's continuation of each prompt, and the first token where it leaves the native."""
    fitting, steps = within_context(host, beginnings, CONTINUED_TOKENS)
    prompts, decode = fitting.tolist(), host.tokenizer.decode
    made = {key: greedy(models[key], prompts, steps) for key in track(models, "Continuing")}
    return [
        {
            "prompt": decode(prompt),
            "tokens": steps,
            "rows": {
                key: {"text": decode(own[n]), "parts_at": parts_at(own[n], made["native"][n])}
                for key, own in made.items()
            },
        }
        for n, prompt in enumerate(prompts)
    ]
