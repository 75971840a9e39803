"""Tokens a second of whole models, in the cases that llama.cpp's own benchmarks run."""

import statistics
import time
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from ...runtime import Model, load_whole
from .llama_peer import LlamaCpp
from .model_files import ModelFiles
from .run import HEADLINE, TINY, Figures, Parts, Run


class Case(NamedTuple):
    prompt: int = 512
    """The tokens of one timed prefill. With 0, only decoding is timed."""
    written: int = 64
    depth: int = 0
    """The tokens that are already in the context."""
    streams: int = 1
    repeats: int = 2
    with_small_files: bool = False
    """Whether the files of about 4 bits are timed, as well as those of 8."""
    isa: str | None = None


CASES = {
    "short": Case(with_small_files=True),
    "long": Case(depth=4096, repeats=1),
    "streams": Case(prompt=0, written=32, depth=8, streams=16, repeats=1),
    "avx2": Case(with_small_files=True, isa="avx2"),
}
QUICK_CASES = {"short": Case(32, 4), "streams": Case(0, 4, depth=8, streams=4)}
SMALL_FILES = {
    HEADLINE: ("as-IQ4_XS-full-effort", "Q4_0", "IQ4_XS"),
    "1.5B-random": ("4-bit", "Q4_0", "IQ4_NL", "IQ4_XS", "Q4_K_S"),
    "SmolLM2-360M-Instruct": ("193MB", "Q4_0", "IQ4_NL", "IQ4_XS"),
    "SmolLM2-135M": ("70MB", "Q4_0", "IQ4_NL", "IQ4_XS+q5_1"),
    "7B-experts-random": ("4-bit", "Q4_0", "IQ4_XS"),
    "GPT-2": ("70MB", "Q4_0", "IQ4_NL", "IQ4_XS"),
}
"""For each model, hdcc's small file, and then those of llama.cpp's that may be its fastest."""
THREADS = 2, 1
WARMING_TOKENS = 128


def parts(run: Run) -> Parts:
    models, cases = run.choose((list(SMALL_FILES), CASES), quick=([TINY], QUICK_CASES))
    return {
        f"{model}/{name}/threads-{threads}": partial(measure, ModelFiles(run, model), case, threads)
        for model, (name, case), threads in product(models, cases.items(), THREADS)
    }


def measure(files: ModelFiles, case: Case, threads: int) -> Figures:
    """hdcc runs before and after llama.cpp, so that a change in the machine reaches both."""
    ours, theirs = ["8-bit"], files.run.choose(["Q8_0"], quick=[])
    if case.with_small_files:
        small, *rivals = SMALL_FILES[files.model]
        ours, theirs = [*ours, small], [*theirs, *rivals]
    paths = {name: files.path(name) for name in ours + theirs}
    models = {name: load_whole(paths[name], threads=threads, isa=case.isa) for name in ours}
    case = case._replace(depth=min(case.depth, models["8-bit"].context - case.prompt))
    timers = {name: Timer(model, case) for name, model in models.items()}
    llama = LlamaCpp(files.run, f"build-{case.isa}" if case.isa else "build")

    def time_hdcc() -> None:
        for _, timer in product(range(case.repeats), timers.values()):
            timer.repeat()

    def time_llama(name: str) -> dict[str, float]:
        if case.streams == 1:
            sizes = case.prompt, case.written, case.depth
            return llama.speeds(paths[name], threads, *sizes, case.repeats)
        sizes = case.streams, case.depth, case.written
        return {"decode": llama.batched_speed(paths[name], threads, *sizes)}

    time_hdcc()
    peers = {name: time_llama(name) for name in theirs}
    time_hdcc()
    speeds = {name: timer.medians() for name, timer in timers.items()}
    return {"depth": case.depth, "hdcc": speeds, "llama.cpp": peers}


class Timer:
    """One of hdcc's files in one case. As in llama.cpp's benchmarks, the tokens are random."""

    def __init__(self, model: Model, case: Case) -> None:
        self._model, self._case, self._random = model, case, np.random.default_rng(0)
        self._streams = [model.stream() for _ in range(case.streams)]
        calls = {"prefill": [case.prompt], "decode": [1] * case.written}
        self._calls = {phase: lengths for phase, lengths in calls.items() if sum(lengths)}
        self._speeds: dict[str, list[float]] = {phase: [] for phase in self._calls}
        self._advance(case.depth or WARMING_TOKENS)

    def _advance(self, length: int) -> None:
        tokens = self._random.integers(self._model.vocabulary, size=length * len(self._streams))
        self._model.advance(self._streams, tokens, [length] * len(self._streams), last=True)

    def repeat(self) -> None:
        for phase, lengths in self._calls.items():
            for stream in self._streams:
                stream.truncate(self._case.depth)
            start = time.perf_counter()
            for length in lengths:
                self._advance(length)
            seconds = time.perf_counter() - start
            self._speeds[phase].append(len(self._streams) * sum(lengths) / seconds)

    def medians(self) -> dict[str, float]:
        return {phase: statistics.median(speeds) for phase, speeds in self._speeds.items()}
