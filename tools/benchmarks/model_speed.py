"""The cases in which a whole model is timed, as llama.cpp's own benchmarks run them."""

import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...runtime import Model
from ..cli.timing import interleave
from .llama_peer import LlamaPeer

REPEATS = 3
FOUR_BITS_OR_MORE = "Q4_0", "IQ4_NL", "IQ4_XS"
"""Its fastest types. Q8_0 has half their speed in prefill."""
MEMORY = """
import pathlib, sys
from hdcc.runtime import load
def kilobytes(key):  # getrusage would give the peak of the parent process
    return int(pathlib.Path("/proc/self/status").read_text().split(key)[1].split()[0])
before = kilobytes("VmRSS:")
load(sys.argv[1])([1] * 8, last=True)
print(kilobytes("VmHWM:") - before)
"""


class Case(NamedTuple):
    name: str
    ours: str
    theirs: tuple[str, ...]
    prompt: int = 0
    written: int = 0
    depth: int = 0
    """The tokens that are already in the context."""
    streams: int = 1

    def peer(self, peer: LlamaPeer, file: Path, threads: int) -> float:
        if self.streams > 1:
            return peer.batched_speed(file, threads, self.streams, self.depth, self.written)
        return peer.speed(file, threads, self.prompt, self.written, self.depth, REPEATS)


CASES = (
    Case("prefill, 8 bits", "8 bits", ("Q8_0",), prompt=512),
    Case("prefill, 8 bits against 4", "8 bits", FOUR_BITS_OR_MORE, prompt=512),
    Case("prefill, small", "small", FOUR_BITS_OR_MORE, prompt=512),
    Case("decode, 8 bits", "8 bits", ("Q8_0",), written=64),
    Case("decode, small", "small", ("IQ4_XS",), written=64),
    Case("prefill after 4,096 tokens", "8 bits", ("Q8_0",), prompt=512, depth=4096),
    Case("decode after 4,096 tokens", "8 bits", ("Q8_0",), written=64, depth=4096),
    Case("16 streams decoding", "8 bits", ("Q8_0",), written=32, depth=16, streams=16),
)


def timed(model: Model, case: Case) -> list[float]:
    """Tokens a second, in each repeat. As in the peer's benchmarks, the tokens are random."""
    rng = np.random.default_rng(0)
    streams = [model.stream() for _ in range(case.streams)]

    def advance(count: int) -> None:
        ids = rng.integers(model.vocabulary, size=count * case.streams)
        model.advance(streams, ids, [count] * case.streams, last=True)

    if case.depth:
        advance(case.depth)
    speeds = []
    for _ in range(1 + REPEATS):
        for stream in streams:
            stream.truncate(case.depth)
        start = time.perf_counter()
        for count in [case.prompt] if case.prompt else [1] * case.written:
            advance(count)
        speeds.append(case.streams * (case.prompt + case.written) / (time.perf_counter() - start))
    return speeds[1:]


def interfaces(model: Model, path: Path) -> dict[str, Any]:
    """The speed of writing text over the bare stream's, and memory over the file's size."""
    prompt = model.encode("The")

    def bare() -> None:
        stream = model.stream()
        for _ in range(64):
            stream(prompt, last=True)

    def writing(**sampling: Any) -> Callable[[], object]:
        return lambda: deque(model.text.pieces(model.generate(prompt, 64, stop=(), **sampling)))

    sampled = writing(temperature=0.8, top_k=40, top_p=0.95)
    seconds = interleave({"bare": bare, "greedy": writing(), "sampled": sampled}, 7)
    kilobytes = int(subprocess.check_output([sys.executable, "-c", MEMORY, path]))
    shares = {name: seconds["bare"] / seconds[name] for name in ("greedy", "sampled")}
    return shares | {"memory": 1024 * kilobytes / model.size, "cache": model.bytes_per_token}
