"""The rows as attached models: how fast they run, and what they write."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from ...compiler.progress import track
from ..hosts import Host, Tokens
from ..patching import patched
from .entries import Entry

Swap = Callable[[], AbstractContextManager[Any]]

LONGEST_PROMPT = 512
TIMED_ROUNDS = 5
TIMED_STEPS = 8
CONTINUED_TOKENS = 32


def swaps(host: Host, name: str, entries: Mapping[str, Entry]) -> dict[str, Swap]:
    """For each row that is a model, a context in which `host.model` is that model."""
    skipped = [step.window for step in entries["skip"].row]
    found: dict[str, Swap] = {
        "native": nullcontext,
        "skip": partial(patched, host.model, skip=skipped),
    }
    for key, entry in entries.items():
        if entry.meshes:
            programs, blocks = [m.program for m in entry.meshes], [m.window for m in entry.meshes]
            found[key] = partial(patched, host.model, *programs, blocks=blocks, name=name)
    return found


def measure_speeds(
    host: Host, models: Mapping[str, Swap], passage: Tokens, rounds: int = TIMED_ROUNDS
) -> dict[str, Any]:
    """Median tokens a second for one sequence. The rows take turns, after a round to warm up."""
    prompt, steps = _prompt(host, passage[None], TIMED_STEPS)
    seconds: dict[str, list[list[float]]] = {key: [] for key in models}
    for _ in track(range(1 + rounds), "Timing"):
        for key, swap in models.items():
            with swap():
                step, stamps = host.decoder(), [time.perf_counter()]
                for tokens in [prompt, *[prompt[:, -1:]] * steps]:
                    step(tokens)
                    stamps.append(time.perf_counter())
            seconds[key].append(np.diff(stamps).tolist())
    timed = {key: np.array(times[1:]) for key, times in seconds.items()}
    return {
        key: {
            "prompt_tokens": prompt.size,
            "prefill": prompt.size / float(np.median(times[:, 0])),
            "prefill_rounds": (prompt.size / times[:, 0]).tolist(),
            "decode": 1 / float(np.median(times[:, 1:])),
            "decode_rounds": (1 / np.median(times[:, 1:], axis=1)).tolist(),
        }
        for key, times in timed.items()
    }


def continue_greedily(
    host: Host, models: Mapping[str, Swap], openings: Tokens
) -> list[dict[str, Any]]:
    """Each row's continuation of each opening, and the first token where it leaves the native."""
    prompts, steps = _prompt(host, openings, CONTINUED_TOKENS)
    made = {}
    for key in track(models, "Continuing passages"):
        with models[key]():
            step, columns = host.decoder(), [prompts]
            for _ in range(steps):
                columns.append(step(columns[-1]).argmax(-1)[:, None])
        made[key] = np.concatenate(columns[1:], axis=1)

    def outcome(key: str, index: int) -> dict[str, Any]:
        differing = np.flatnonzero(made[key][index] != made["native"][index])
        return {
            "text": host.tokenizer.decode(made[key][index].tolist()),
            "parts_at": int(differing[0]) if differing.size else None,
        }

    return [
        {
            "prompt": host.tokenizer.decode(prompt.tolist()),
            "tokens": steps,
            "rows": {key: outcome(key, index) for key in models},
        }
        for index, prompt in enumerate(prompts)
    ]


def _prompt(host: Host, tokens: Tokens, steps: int) -> tuple[Tokens, int]:
    """A prompt and a number of steps that fit in the model's context together."""
    context = host.context or LONGEST_PROMPT + steps
    steps = min(steps, context // 2)
    return tokens[:, : min(LONGEST_PROMPT, context - steps)], steps
