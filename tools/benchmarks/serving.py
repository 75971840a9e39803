"""`hdcc serve` beside llama-server and beside its own bare engine, all at 8 bits."""

import asyncio
import statistics
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from itertools import count, cycle
from typing import Any, NamedTuple

from ...runtime import Model, load_whole
from ...runtime.loading import usable_cores
from .llama_peer import FLASH_ATTENTION, LlamaCpp
from .model_files import ModelFiles
from .run import HDCC, HEADLINE, TINY, Figures, Parts, Run
from .servers import Messages, Server, serving


class Load(NamedTuple):
    clients: int = 16
    written: int = 48
    """The tokens of each reply."""
    rounds: int = 3
    peer_rounds: int = 1
    """A round of llama-server's takes several times as long."""
    system_tokens: int = 2000
    streams: int = 64
    """How many requests share that system prompt at once."""


LOADS = {HEADLINE: Load(), "SmolLM2-135M-Instruct": Load(rounds=5, peer_rounds=2)}
QUICK_LOAD = Load(clients=4, written=8, rounds=1, system_tokens=300, streams=8)
TOPICS = "tides", "bridges", "bees", "chess", "glass", "rivers", "bread", "clocks"
STRINGS = {"type": "array", "items": {"type": "string"}, "minItems": 8}
FIELDS = {"title": {"type": "string"}, "year": {"type": "integer"}, "paragraphs": STRINGS}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
WAYS: dict[str, dict[str, Any]] = {
    "whole": {},
    "streamed": {"stream": True},
    "schema": {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "essay", "schema": SCHEMA},
        }
    },
}
SLOT_TOKENS = 256
"""The context that llama-server needs for one request, besides any system prompt."""
CACHED_REPEATS = 5
SHARING_TOKENS = 24
"""The replies that share a prompt are long enough for all of them to run at once."""
POLLING_SECONDS = 0.05


def parts(run: Run) -> Parts:
    def measure(part: Callable[..., Coroutine[Any, Any, Figures]], *given: object) -> Figures:
        return asyncio.run(part(*given))

    return {
        f"{model}/{name}": partial(measure, part, ModelFiles(run, model), load)
        for model, load in run.choose(LOADS, quick={TINY: QUICK_LOAD}).items()
        for name, part in (("throughput", throughput), ("system-prompt", system_prompt))
    }


def _hdcc(files: ModelFiles) -> AbstractAsyncContextManager[Server]:
    """Neither server guesses ahead, and nor does the bare engine."""
    return serving(*HDCC, "serve", files.path("8-bit"), "--no-draft")


def _llama(
    files: ModelFiles, flash: str, slots: int, slot_tokens: int
) -> AbstractAsyncContextManager[Server]:
    program, threads = LlamaCpp(files.run).program("llama-server"), usable_cores()
    batching = "--parallel", slots, "--ctx-size", slots * slot_tokens, "--cont-batching"
    options = "--flash-attn", flash, "--threads", threads, "--threads-batch", threads
    return serving(program, "--model", files.path("Q8_0"), *batching, *options)


def _chats(load: Load, way: str, number: int) -> list[Messages]:
    """One round's requests. Each starts with its own number, so no cache has seen any of them."""
    first = 1000 * (1 + list(WAYS).index(way)) + load.clients * number
    return [
        [
            {"role": "system", "content": f"{first + client}. You are a helpful assistant."},
            {"role": "user", "content": f"Write a long essay on the history of {topic}."},
        ]
        for client, topic in zip(range(load.clients), cycle(TOPICS))
    ]


async def throughput(files: ModelFiles, load: Load) -> Figures:
    """Tokens written in a second, with the time of their prompts included."""
    model = load_whole(files.path("8-bit"))
    async with _hdcc(files) as server:
        ours, bare = Rounds(server, load), []
        await ours.warm_up()
        for number in range(load.rounds):
            bare.append(_bare_speed(model, _chats(load, "whole", number), load.written))
            await ours.run(number, WAYS)
    async with _hdcc(files) as fresh:
        figures = {"bare engine": {"whole": statistics.median(bare)}}
        figures["hdcc"] = await ours.figures(fresh)
    if not files.run.quick:
        figures["llama-server"] = await _best_of_llama(files, load)
    return {"clients": load.clients, "servers": figures}


async def _best_of_llama(files: ModelFiles, load: Load) -> Figures:
    """Whole replies choose between flash attention on and off, and the rest use the faster."""
    started = partial(_llama, files, slots=load.clients, slot_tokens=SLOT_TOKENS)
    async with started("on") as first, started("off") as second:
        tried = {"on": Rounds(first, load), "off": Rounds(second, load)}
        for rounds in tried.values():
            await rounds.warm_up()
            for number in range(load.peer_rounds):
                await rounds.run(number, ["whole"])
        flash = max(tried, key=lambda name: statistics.median(tried[name].speeds["whole"]))
        for number in range(load.peer_rounds):
            await tried[flash].run(number, ["streamed", "schema"])
    async with started(flash) as fresh:
        return await tried[flash].figures(fresh) | {"flash_attention": flash}


class Rounds:
    """What one server did under load. In a round, every client sends one request at once."""

    def __init__(self, server: Server, load: Load) -> None:
        self._server, self._load = server, load
        self.speeds: dict[str, list[float]] = {way: [] for way in WAYS}
        self._first_replies: list[str] = []

    async def warm_up(self) -> None:
        for options in WAYS.values():
            await self._server.reply([{"role": "user", "content": "Hello"}], 2, **options)

    async def run(self, number: int, ways: Iterable[str]) -> None:
        for way in ways:
            chats = _chats(self._load, way, number)
            replies, seconds = await self._server.together(chats, self._load.written, **WAYS[way])
            self.speeds[way].append(sum(reply.tokens for reply in replies) / seconds)
            if (way, number) == ("whole", 0):
                self._first_replies = [reply.text for reply in replies]

    async def figures(self, fresh: Server) -> Figures:
        """The median speeds, and how many of the first round's replies change when sent alone.

        Those go to a fresh server, whose cache holds nothing that was computed in a batch.
        """
        changed = 0
        for chat, text in zip(_chats(self._load, "whole", 0), self._first_replies, strict=True):
            changed += (await fresh.reply(chat, self._load.written)).text != text
        medians = {way: statistics.median(speeds) for way, speeds in self.speeds.items()}
        return medians | {"changed": changed}


def _bare_speed(model: Model, chats: list[Messages], written: int) -> float:
    """One round with no server: the prompts in one pass, and then a token of each reply a pass."""
    prompts = [model.encode_chat(chat) for chat in chats]
    tokens, lengths = [token for prompt in prompts for token in prompt], list(map(len, prompts))
    start, streams = time.perf_counter(), [model.stream() for _ in prompts]
    for _ in range(written):
        logits = model.advance(streams, tokens, lengths, last=True)
        tokens = [model.sample(row, own.position) for row, own in zip(logits, streams, strict=True)]
        lengths = [1] * len(streams)
    return len(streams) * written / (time.perf_counter() - start)


async def system_prompt(files: ModelFiles, load: Load) -> Figures:
    """The time to the first token after a long system prompt, and the memory that sharing takes."""
    model = load_whole(files.path("8-bit"))
    rules = (f"Rule {n}: be exact about {TOPICS[n % 8]}. " for n in range(load.system_tokens))
    system = model.decode(model.encode("".join(rules))[: load.system_tokens])
    chats = (
        [
            {"role": "system", "content": system},
            {"role": "user", "content": f"{n}: write an essay on it."},
        ]
        for n in count()
    )

    async def first_tokens(server: Server) -> Figures:
        """A reply of one token is timed. The first request finds no prompt in the cache."""
        await server.reply([{"role": "user", "content": "Hello"}], 1)
        cold, *cached = [
            (await server.together([next(chats)], 1))[1] for _ in range(1 + CACHED_REPEATS)
        ]
        return {"cold_seconds": cold, "cached_seconds": statistics.median(cached)}

    async with _hdcc(files) as server:
        ours = await first_tokens(server)
        ours |= await _sharing(server, [next(chats) for _ in range(load.streams)])
    ours["prompt_bytes"] = load.system_tokens * model.bytes_per_token
    figures = {"hdcc": ours}
    if not files.run.quick:
        tried = []
        for flash in FLASH_ATTENTION:
            async with _llama(files, flash, 1, load.system_tokens + SLOT_TOKENS) as server:
                tried.append(await first_tokens(server))
        figures["llama-server"] = {key: min(own[key] for own in tried) for key in tried[0]}
    return {"tokens": load.system_tokens, "servers": figures}


async def _sharing(server: Server, chats: list[Messages]) -> Figures:
    """The most streams and the most bytes of KV cache that /metrics shows while these run."""
    replies, seen = asyncio.ensure_future(server.together(chats, SHARING_TOKENS)), []
    while not replies.done():
        seen.append(await server.metrics())
        await asyncio.sleep(POLLING_SECONDS)
    await replies
    return {
        "streams": int(max(metrics["hdcc_requests_running"] for metrics in seen)),
        "cache_bytes": int(max(metrics["hdcc_cache_bytes"] for metrics in seen)),
    }
