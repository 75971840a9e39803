"""Timing calls side by side, so that whatever disturbs the machine disturbs them all."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Name = TypeVar("Name")


def _seconds_each(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def interleave(
    calls: Mapping[Name, Callable[[], object]], rounds: int = 9, turn: float = 0.01
) -> dict[Name, float]:
    """Each call's median seconds. In a round, each is warmed, then runs for `turn` seconds."""
    for call in calls.values():
        call()
    repeats = {name: int(turn / _seconds_each(call, 2)) + 1 for name, call in calls.items()}
    times: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            _seconds_each(call, repeats[name] // 4 + 1)
            times[name].append(_seconds_each(call, repeats[name]))
    return {name: statistics.median(taken) for name, taken in times.items()}
