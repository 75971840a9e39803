"""Speculative decoding, as a ratio to plain decoding of the same replies."""

import asyncio
import inspect
import statistics
import textwrap
import time
from functools import partial
from itertools import product
from typing import NamedTuple

from ...runtime import HdccError, Model, load_whole
from ...runtime.generation import Request, Scheduler
from ...runtime.loading import usable_cores
from .llama_peer import LlamaCpp
from .markdown import Results, Rows, Table, rate
from .model_files import ModelFiles
from .run import HEADLINE, TINY, Figures, Parts, Run
from .servers import serving
from .serving import TOPICS


class Case(NamedTuple):
    model: str
    file: str
    mesh: bool = False
    draft: tuple[str, str] | None = None
    """The model and the file of a draft model."""
    peer: str | None = None
    """llama.cpp's fastest file of about that size."""
    rounds: int = 1


SMALL = "SmolLM2-135M-Instruct"
CASES = (
    Case(HEADLINE, "8-bit", True, (SMALL, "70MB"), "Q8_0"),
    Case(HEADLINE, "as-IQ4_XS-full-effort", True, (SMALL, "70MB"), "Q4_0"),
    Case(SMALL, "8-bit", rounds=7),
)
SOURCES = {"lookup": "lookup", "mesh": "draft mesh", "draft": "draft model"}
TEMPERATURES = 0, 0.7
CLIENTS = 16
TURN_SECONDS, RESTING_SECONDS = 0.1, 0.002
"""Before its turn, a source waits for the threads of the one before to sleep."""
PASS_LENGTHS, PASS_START = (1, 2, 4, 8, 12, 16), 130
QUESTIONS = (
    "Why do some birds migrate while others stay for the winter?",
    "I have my first job interview tomorrow. How should I prepare?",
    "Tell me a short story about a lighthouse keeper.",
)
EDITED = statistics.median_low, textwrap.indent, statistics.mode
N_GRAMS = "--spec-ngram-simple-size-n", 4, "--spec-ngram-simple-size-m", 24
PEER_SETTINGS = {
    "no guesses": (),
    "n-grams": ("--spec-type", "ngram-simple", *N_GRAMS),
    "draft and n-grams": (
        *("--spec-type", "ngram-simple,draft-simple", *N_GRAMS),
        *("--spec-draft-n-max", 4, "--spec-draft-p-min", 0.75),
    ),
}


def parts(run: Run) -> Parts:
    found: Parts = {}
    for case in run.choose(CASES, quick=(Case(TINY, "8-bit", draft=(TINY, "8-bit")),)):
        found[f"{case.model}/{case.file}/alone"] = partial(alone, run, case)
        found[f"{case.model}/{case.file}/together"] = partial(together, run, case)
        found[f"{case.model}/{case.file}/passes"] = partial(passes, run, case)
    return found


def _models(run: Run, case: Case) -> dict[str, Model]:
    files = ModelFiles(run, case.model)
    path = files.path(case.file)
    models = {"plain": load_whole(path, draft=False), "lookup": load_whole(path)}
    if case.mesh:
        models["mesh"] = load_whole(files.drafted(case.file))
    if case.draft:
        models["draft"] = load_whole(path, draft=ModelFiles(run, case.draft[0]).path(case.draft[1]))
    return models


def _speeds(
    models: dict[str, Model], batches: list[list[str]], count: int, temperature: float, rounds: int
) -> dict[str, float]:
    """The sources take short turns at a batch, so that a change in the machine reaches all."""
    tokens, seconds = 0, dict.fromkeys(models, 0.0)
    for messages in batches * rounds:
        runs = {source: _Timed(own, messages, count, temperature) for source, own in models.items()}
        while busy := [own for own in runs.values() if own.scheduler.busy]:
            min(busy, key=lambda own: own.written).take_turn()
        for source, own in runs.items():
            if [reply.tokens for reply in own.replies] != [r.tokens for r in runs["plain"].replies]:
                raise HdccError("guessing ahead changed a reply")
            seconds[source] += own.seconds
        tokens += runs["plain"].written - runs["plain"].untimed
    return {source: tokens / own for source, own in seconds.items()}


class _Timed:
    """Some replies, which are timed once every one of them has begun."""

    def __init__(self, model: Model, messages: list[str], count: int, temperature: float) -> None:
        self.scheduler = scheduler = Scheduler(model, len(messages), cache_bytes=None)
        prompts = (model.encode_chat([{"role": "user", "content": own}]) for own in messages)
        self.replies = [
            scheduler.submit(Request.of(model, prompt, count, temperature=temperature, seed=0))
            for prompt in prompts
        ]
        while not all(reply.tokens or reply.finish_reason for reply in self.replies):
            scheduler.step()
        self.untimed, self.seconds = self.written, 0.0

    @property
    def written(self) -> int:
        return sum(len(reply.tokens) for reply in self.replies)

    def take_turn(self) -> None:
        time.sleep(RESTING_SECONDS)
        start = time.perf_counter()
        while self.scheduler.busy and time.perf_counter() - start < TURN_SECONDS:
            self.scheduler.step()
        self.seconds += time.perf_counter() - start


def alone(run: Run, case: Case) -> Figures:
    order = "Rename this function to `renamed`, and give all of it back with no other change."
    edits = [f"{order}\n\n```python\n{inspect.getsource(function)}```" for function in EDITED]
    requests = run.choose({"chat": [*QUESTIONS], "edit": edits}, quick={"chat": ["Hi"]})
    models, count, figures = _models(run, case), run.choose(96, quick=8), Figures()
    for (kind, messages), temperature in product(requests.items(), TEMPERATURES):
        batches = [[message] for message in messages]
        figures[f"{kind}/{temperature}"] = _speeds(models, batches, count, temperature, case.rounds)
    for setting in PEER_SETTINGS if case.peer else ():
        for row, speed in asyncio.run(_peer_speeds(run, case, setting, requests, count)).items():
            figures[row].setdefault("llama-server", {})[setting] = speed
    return figures


def together(run: Run, case: Case) -> Figures:
    kinds = "Write a long essay on the history of {}.", "Explain {} to a child."
    messages = [kind.format(topic) for kind, topic in product(kinds, TOPICS)][:CLIENTS]
    count, rounds = run.choose((48, max(case.rounds, 3)), quick=(4, 1))
    return {f"{CLIENTS} chats/0": _speeds(_models(run, case), [messages], count, 0, rounds)}


def passes(run: Run, case: Case) -> Figures:
    """The seconds of a pass of each length, with every token's logits, after a short prompt."""
    model = load_whole(ModelFiles(run, case.model).path(case.file))
    stream, seconds = model.stream(), {length: list[float]() for length in PASS_LENGTHS}
    stream(range(start := min(PASS_START, model.context // 2)))
    for _, length in product(range(run.choose(15, quick=1)), PASS_LENGTHS):
        began = time.perf_counter()
        stream(range(length))
        seconds[length].append(time.perf_counter() - began)
        stream.truncate(start)
    return {str(length): statistics.median(own) for length, own in seconds.items()}


async def _peer_speeds(
    run: Run, case: Case, setting: str, requests: dict[str, list[str]], count: int
) -> dict[str, float]:
    """By llama-server's own clock, which also starts at the first token."""
    assert case.peer and case.draft
    options: list[object] = ["--model", ModelFiles(run, case.model).path(case.peer)]
    options += "--parallel", 1, "--ctx-size", 1024, "--threads", usable_cores()
    if "draft" in setting:
        options += "--spec-draft-model", ModelFiles(run, case.draft[0]).path("Q8_0")
    program, speeds = LlamaCpp(run).program("llama-server"), {}
    async with serving(program, *options, *PEER_SETTINGS[setting]) as server:
        for (kind, messages), temperature in product(requests.items(), TEMPERATURES):
            timings = [await server.timings(own, count, temperature) for own in messages]
            tokens = sum(own["predicted_n"] - 1 for own in timings)
            speeds[f"{kind}/{temperature}"] = 1e3 * tokens / sum(t["predicted_ms"] for t in timings)
    return speeds


def table(results: Results) -> Rows:
    yield "model", "request", "temperature", "plain", *SOURCES.values(), "llama-server"
    last = ""
    for part, figures in results.of("speculation").items():
        for row, speeds in () if part.endswith("passes") else figures.items():
            model, plain = ", ".join(part.split("/")[:2]), speeds["plain"]
            ratios = (f"{speeds[s] / plain:.2f}x" if s in speeds else "" for s in SOURCES)
            peer = ""
            if tried := speeds.get("llama-server"):
                best = max(tried, key=tried.__getitem__)
                peer = f"{rate(tried[best])} ({best})"
            yield "" if model == last else model, *row.split("/"), rate(plain), *ratios, peer
            last = model


def pass_costs(results: Results) -> Rows:
    yield "model", "1 token, ms", *map(str, PASS_LENGTHS[1:])
    for part, seconds in results.of("speculation", "*/passes").items():
        one, *more = seconds.values()
        ratios = (f"{own / one:.2f}x" for own in more)
        yield ", ".join(part.split("/")[:2]), f"{1e3 * one:.1f}", *ratios


TABLES: dict[str, Table] = {"speculation": table, "pass-costs": pass_costs}
