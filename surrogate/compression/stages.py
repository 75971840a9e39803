"""Announcing the stages of a long run, and timing them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .. import sharding
from ..fitting.costs import in_words
from ..fitting.store import check_room
from ..notes import note
from .costs import gate_in_words
from .workspace import Workspace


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

    def begin(self, expected: dict[str, Any], remark: str, work: Workspace) -> None:
        """Say what the run will take, and refuse it if the disk is too full."""
        self.note(f"This takes {in_words(expected)}{remark}.")
        self.note(gate_in_words(expected))
        if held := work.held_bytes():
            self.note(f"Resuming from {work.folder}")
        sharding.led(partial(check_room, work.folder, expected["disk_bytes"] - held))
