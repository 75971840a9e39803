"""How fast each row runs, and how far that is from the native model."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...compiler.progress import track
from ..hosts import Host, Tokens
from .decoding import Running, within_context
from .statistics import median_ratio

TIMED_ROUNDS = 6
"""The fewest that give a speed-up a 95% interval."""
TIMED_STEPS = 8


def measure_speeds(
    host: Host, models: Mapping[str, Running], passage: Tokens, rounds: int = TIMED_ROUNDS
) -> dict[str, Any]:
    """Median tokens a second for one sequence. The rows take turns, after a round to warm up.

    A row's speed-up is taken round by round, against the row called "native".
    """
    prompt, steps = within_context(host, passage[None], TIMED_STEPS)
    seconds: dict[str, list[list[float]]] = {key: [] for key in models}
    for _ in track(range(1 + rounds), "Timing"):
        for key, running in models.items():
            with running() as step:
                stamps = [time.perf_counter()]
                for tokens in [prompt, *[prompt[:, -1:]] * steps]:
                    step(tokens)
                    stamps.append(time.perf_counter())
            seconds[key].append(np.diff(stamps).tolist())
    speeds = {key: _speeds(np.array(times[1:]), prompt.size) for key, times in seconds.items()}
    for key in speeds.keys() - {"native"}:
        for stage in ("prefill", "decode"):
            own, native = (speeds[row][f"{stage}_rounds"] for row in (key, "native"))
            speeds[key][f"{stage}_speedup"] = median_ratio(own, native)
    return speeds


def _speeds(seconds: Any, prompt_tokens: int) -> dict[str, Any]:
    """`seconds` has a row for each round: the prompt's time, and then each step's."""
    return {
        "prompt_tokens": prompt_tokens,
        "prefill": prompt_tokens / float(np.median(seconds[:, 0])),
        "prefill_rounds": (prompt_tokens / seconds[:, 0]).tolist(),
        "decode": 1 / float(np.median(seconds[:, 1:])),
        "decode_rounds": (1 / np.median(seconds[:, 1:], axis=1)).tolist(),
    }
