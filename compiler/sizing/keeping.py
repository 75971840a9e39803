"""Work that is kept on disk, so that memory holds one block's and a stopped run resumes."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.files import replacing
from ..graph.ops import Array
from ..progress import track

Arrays = Mapping[str, Array]

SECONDS_BETWEEN_SAVES = 20


@dataclass(frozen=True)
class Kept:
    """Arrays by name. Work is found by what it was made from, so none is ever stale."""

    folder: Path
    origin: str = ""

    def made_from(self, *things: Any) -> "Kept":
        """For work that also depends on `things`: JSON data, with any arrays in it."""
        described = json.dumps([self.origin, things], default=lambda array: array.tolist())
        return Kept(self.folder, hashlib.sha256(described.encode()).hexdigest()[:24])

    def _path(self, name: object) -> Path:
        return self.folder / f"{self.origin}-{name}.npz".replace(" ", "-")

    def __setitem__(self, name: object, arrays: Mapping[str, Any]) -> None:
        with replacing(self._path(name)) as file:
            np.savez(file, **{key: value for key, value in arrays.items() if value is not None})

    def __getitem__(self, name: object) -> Arrays:
        with np.load(self._path(name)) as stored:
            return dict(stored)

    def once(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        if not self._path(name).exists():
            self[name] = make()
        return self[name]

    def in_turn(
        self,
        title: str,
        items: Sequence[int],
        start: Callable[[], Arrays],
        advance: Callable[[int, Arrays], Arrays],
    ) -> Arrays:
        """Advance a state by each item. Items that an earlier run got past are not done again."""
        state = self.once(title, lambda: {**start(), "done": np.array(0)})
        done, saved = int(state["done"]), time.monotonic()
        for at in track(range(done, len(items)), title):
            state = advance(items[at], state)
            if at + 1 == len(items) or time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                self[title], saved = {**state, "done": at + 1}, time.monotonic()
        return state
