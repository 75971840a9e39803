"""Announcing the stages of a long run, and timing them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..notes import note


class Stages:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._began = time.monotonic()

    def note(self, text: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self._began), 60)
        note(f"[{minutes}:{seconds:02}] {text}")

    @contextmanager
    def during(self, stage: str, detail: str) -> Iterator[None]:
        self.note(f"{stage.capitalize()}: {detail}")
        began = time.monotonic()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0) + time.monotonic() - began
