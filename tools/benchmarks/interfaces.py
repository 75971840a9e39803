"""What each way of calling a whole model costs, beside the bare stream in Python."""

import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ...runtime import Chat, Model, load_whole
from ...surrogate.evaluation.whole import last_logits
from ..cli.timing import interleave
from .embedded import built
from .model_speed import PROMPT, WRITTEN

ROUNDS = 11
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-k and top-p": {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
}
TOO_MANY_THREADS = 16
MEMORY = """
import pathlib, sys
from hdcc.runtime import load
def kilobytes(key):  # getrusage would give the peak of the parent process
    return int(pathlib.Path("/proc/self/status").read_text().split(key)[1].split()[0])
before = kilobytes("VmRSS:")
model = load(sys.argv[1])
model([1] * 512, last=True)
print(kilobytes("VmHWM:") - before - 512 * model.bytes_per_token // 1024)
"""


def bare(model: Model, prompt: list[int], written: int = WRITTEN) -> None:
    stream = model.stream()
    stream(prompt, last=True)
    for _ in range(written - 1):
        stream(prompt[:1], last=True)


def shares(base: Callable[[], object], calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Each call's speed over that of `base`."""
    seconds = interleave({"": base} | calls, ROUNDS)
    return {name: seconds[""] / seconds[name] for name in calls}


def generating(model: Model) -> dict[str, float]:
    prompt = model.encode("The")

    def write(sampling: dict[str, Any]) -> object:
        return deque(model.text.pieces(model.generate(prompt, WRITTEN, stop=(), **sampling)))

    calls = {name: partial(write, sampling) for name, sampling in SAMPLINGS.items()}
    return shares(partial(bare, model, prompt), dict(calls))


def chatting(model: Model) -> float:
    """A first turn, with its template, against as many tokens through the bare stream."""
    message, sampling = "Tell me a long story about the sea.", SAMPLINGS["top-k and top-p"]
    prompt = model.encode_chat([{"role": "user", "content": message}])

    def turn() -> int:
        deque((chat := Chat(model, **sampling)).reply(message, WRITTEN))
        return chat.stream.position - len(prompt) + 1

    return shares(partial(bare, model, prompt, turn()), {"chat": turn})["chat"]


def scoring(model: Model) -> float:
    """`eval`'s way to a passage's logits, against one call that asks for the same ones."""
    ids, scored = np.arange(PROMPT), PROMPT // 2

    def direct() -> None:
        (stream := model.stream())(ids[:-scored], last=True)
        stream(ids[-scored:])

    return shares(direct, {"eval": lambda: deque(last_logits(model, ids, scored), 0)})["eval"]


def from_c(model: Model, path: Path) -> dict[str, float]:
    """The speed in C over that in Python. The two take turns."""
    ratios: dict[str, list[float]] = {"prefill": [], "decode": []}
    stream, ids = model.stream(), np.arange(PROMPT)
    with TemporaryDirectory() as folder:
        timer = built(Path(__file__).with_suffix(".c"), Path(folder))
        for _ in range(ROUNDS):
            for phase, count, calls in ("prefill", PROMPT, 1), ("decode", 1, WRITTEN):
                given = map(str, (path, model.threads, count, calls))
                in_c = float(subprocess.check_output([timer, *given]))
                for _ in range(2):  # The first warms up, as in C.
                    stream.truncate(0)
                    start = time.perf_counter()
                    for _ in range(calls):
                        stream(ids[:count], last=True)
                ratios[phase].append((time.perf_counter() - start) / in_c)
    return {phase: statistics.median(own) for phase, own in ratios.items()}


def crowded(model: Model, path: Path) -> dict[str, float]:
    """The speed with too many threads, over that with one for each core."""
    many, ids = load_whole(path, threads=TOO_MANY_THREADS), list(range(PROMPT))
    return {
        phase: shares(partial(bare, model, *work), {"many": partial(bare, many, *work)})["many"]
        for phase, work in {"prefill": (ids, 1), "decode": ([1], WRITTEN)}.items()
    }


def first_token(path: Path) -> float:
    command = [sys.executable, "-m", "hdcc.tools", "generate", str(path), "The", "--tokens", "1"]
    return interleave({"": partial(subprocess.run, command, check=True, capture_output=True)}, 5)[
        ""
    ]


def interfaces(path: Path, small: Path, instructed: Path) -> dict[str, Any]:
    model, files = load_whole(path), {"8 bits": path, "small": small}
    memory = {
        name: 1024 * int(subprocess.check_output([sys.executable, "-c", MEMORY, own]))
        for name, own in files.items()
    }
    return {
        "threads": model.threads,
        "generate": {name: generating(load_whole(own)) for name, own in files.items()},
        "chat": chatting(load_whole(instructed)),
        "eval": scoring(model),
        "c": from_c(model, path),
        "crowded": crowded(model, path) | {"threads": TOO_MANY_THREADS},
        "first_token": first_token(path),
        "memory": {name: memory[name] / own.stat().st_size for name, own in files.items()},
        "cache": model.bytes_per_token,
    }
