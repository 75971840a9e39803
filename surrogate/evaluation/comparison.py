"""The rows of one evaluation, whether they are meshes in a model or whole compiled models."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ...runtime.errors import HdccError
from ..hosts import Host
from ..text.overlap import Seen
from ..text.passages import Passages
from .decoding import Running
from .scores import RowScores, Scores


class Comparison(ABC):
    """Its rows have the keys of the report's `results`: "joint" is the one under test."""

    host: Host
    labels: dict[str, str]
    running: dict[str, Running]
    """The rows that stand for a usable model, and so are timed."""
    seen: dict[str, Seen]
    """The text that went into each mesh or model of any row, by its label."""
    mean: dict[str, Any] | None = None
    """Where the mean update came from, if that control is a row."""

    @abstractmethod
    def describe(self, key: str, scores: RowScores) -> dict[str, Any]:
        """What a row is made of, and its size."""

    @abstractmethod
    def _score(self, passages: Passages, scored: int, keys: Collection[str]) -> Scores: ...

    def score(self, passages: Passages, scored: int, keys: Collection[str]) -> Scores:
        """Score the last `scored` positions for these rows. Every KL that comes back is finite."""
        scores = self._score(passages, scored, keys)
        broken = [key for key, row in scores.rows.items() if not np.isfinite(row.kl).all()]
        if broken:
            native = "native" in broken or not np.isfinite(scores.native_nll).all()
            name = f"the native model {self.host.name}" if native else self.labels[broken[0]]
            advice = "" if self.host.dtype == "float32" else ": try --dtype float32"
            raise HdccError(f"the logits of {name} are not finite in {self.host.dtype}{advice}")
        return scores


def seen_by_label(fittings: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[str, Seen]:
    """The text that each label's fits have seen. Files in different folders may share a label."""
    found: dict[str, Seen] = {}
    for label, fitting in fittings:
        found[label] = found.get(label, Seen()) | Seen.recorded_in(fitting)
    return found


def rival_key(number: int) -> str:
    """The key of a set given with `--against`, counting from 1."""
    return "against" if number == 1 else f"against-{number}"
