"""The cases in which a whole model is timed, as llama.cpp's own benchmarks run them."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...runtime import Model, load_whole
from .llama_peer import LlamaPeer, Speeds

PROMPT, WRITTEN, DEPTH = 512, 64, 4096


class Case(NamedTuple):
    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    """The fastest of these types counts."""
    prompt: int = 0
    written: int = 0
    depth: int = 0
    """The tokens that are already in the context."""
    streams: int = 1


def cases(context: int, types: tuple[str, ...]) -> dict[str, Case]:
    """`types` are those of the peer's that may be its fastest in prefill."""
    return {
        "prefill": Case(("8 bits", "small"), types, prompt=PROMPT),
        "decode": Case(("8 bits",), ("Q8_0",), written=WRITTEN),
        "decode small": Case(("small",), ("IQ4_XS",), written=WRITTEN),
        "deep": Case(("8 bits",), ("Q8_0",), PROMPT, WRITTEN, min(DEPTH, context - PROMPT)),
        "streams": Case(("8 bits",), ("Q8_0",), written=WRITTEN // 2, depth=8, streams=16),
    }


class Timed:
    """One model in one case. As in the peer's benchmarks, the tokens are random."""

    def __init__(self, model: Model, case: Case) -> None:
        self.model, self._case, self._random = model, case, np.random.default_rng(0)
        self._streams = [model.stream() for _ in range(case.streams)]
        phases = {"prefill": [case.prompt], "decode": [1] * case.written}
        self._calls = {phase: calls for phase, calls in phases.items() if sum(calls)}
        self.speeds: dict[str, list[float]] = {phase: [] for phase in self._calls}
        self._advance(case.depth or PROMPT // 4)

    def _advance(self, count: int) -> None:
        ids = self._random.integers(self.model.vocabulary, size=count * len(self._streams))
        self.model.advance(self._streams, ids, [count] * len(self._streams), last=True)

    def repeat(self) -> None:
        for phase, calls in self._calls.items():
            for stream in self._streams:
                stream.truncate(self._case.depth)
            start = time.perf_counter()
            for count in calls:
                self._advance(count)
            self.speeds[phase].append(
                self._case.streams * sum(calls) / (time.perf_counter() - start)
            )


class Contest(NamedTuple):
    files: Mapping[str, Path]
    """hdcc's and the peer's, by the names that the cases use."""
    peer: LlamaPeer
    isa: str | None
    threads: Sequence[int]
    repeats: int

    def _repeats(self, case: Case) -> int:
        """Cases with an empty context are short, and so can afford more."""
        return self.repeats if case.depth else max(self.repeats, 2)

    def _theirs(self, case: Case, file: Path) -> Speeds:
        if case.streams > 1:
            return self.peer.batched_speeds(
                file, self.threads, case.streams, case.depth, case.written
            )
        return self.peer.speeds(
            file, self.threads, case.prompt, case.written, case.depth, self._repeats(case)
        )

    def rows(self, case: Case) -> Iterator[dict[str, Any]]:
        """hdcc runs before and after the peer, so that a change in the machine reaches both."""
        ours = {
            (name, count): Timed(load_whole(self.files[name], threads=count, isa=self.isa), case)
            for name in case.ours
            for count in self.threads
        }

        def repeat() -> None:
            for _ in range(self._repeats(case)):
                for timed in ours.values():
                    timed.repeat()

        repeat()
        theirs = {kind: self._theirs(case, self.files[kind]) for kind in case.theirs}
        repeat()
        for (name, count), timed in ours.items():
            for phase, speeds in timed.speeds.items():
                peer, fastest = max((own[phase, count], kind) for kind, own in theirs.items())
                speed = statistics.median(speeds)
                row = {"phase": phase, "depth": case.depth, "streams": case.streams, "file": name}
                row |= {"threads": count, "hdcc": speed, "type": fastest, "peer": peer}
                yield row | {"ratio": speed / peer}
