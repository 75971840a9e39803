"""A server on the loopback, and clients that call it through the `openai` library."""

import asyncio
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from tempfile import TemporaryFile
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, build_opener

import openai

from ...runtime import HdccError

HOST = "127.0.0.1"
STARTING_SECONDS, STOPPING_SECONDS, REPLY_SECONDS = 300, 20, 900

Messages = list[Any]


class Reply(NamedTuple):
    text: str
    tokens: int


class Server:
    def __init__(self, url: str, client: openai.AsyncOpenAI) -> None:
        self._url, self._client = url, client

    async def reply(self, messages: Messages, tokens: int, **options: Any) -> Reply:
        """The greedy reply, whole or streamed."""
        if options.get("stream"):
            options["stream_options"] = {"include_usage": True}
        answer = await self._client.chat.completions.create(
            model="model", messages=messages, max_tokens=tokens, temperature=0, **options
        )
        if not options.get("stream"):
            return Reply(answer.choices[0].message.content or "", answer.usage.completion_tokens)
        chunks = [chunk async for chunk in answer]
        pieces = (choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        return Reply("".join(pieces), chunks[-1].usage.completion_tokens)

    async def timings(self, message: str, tokens: int, temperature: float) -> Any:
        """What llama-server says that a reply took. It samples from all tokens, as hdcc does."""
        answer: Any = await self._client.chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": message}],
            max_tokens=tokens,
            temperature=temperature,
            seed=0,
            extra_body={"top_k": 0, "top_p": 1, "min_p": 0},
        )
        return answer.timings

    async def together(
        self, chats: Sequence[Messages], tokens: int, **options: Any
    ) -> tuple[list[Reply], float]:
        """The replies to requests that are all sent at once, and the seconds until the last."""
        start = time.perf_counter()
        replies = await asyncio.gather(*(self.reply(chat, tokens, **options) for chat in chats))
        return replies, time.perf_counter() - start

    async def page(self, path: str) -> str:
        def read() -> bytes:
            with build_opener(ProxyHandler({})).open(self._url + path, timeout=10) as answer:
                return bytes(answer.read())

        return (await asyncio.to_thread(read)).decode()

    async def metrics(self) -> dict[str, float]:
        lines = (await self.page("/metrics")).splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}


@asynccontextmanager
async def serving(*command: object) -> AsyncIterator[Server]:
    """Runs a command that takes `--host` and `--port`, for as long as the block lasts."""
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    words, url = [*map(str, command), "--host", HOST, "--port", str(port)], f"http://{HOST}:{port}"
    client = openai.AsyncOpenAI(
        base_url=f"{url}/v1",
        api_key="unused",
        max_retries=0,
        timeout=REPLY_SECONDS,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),  # It must use no proxy.
    )
    with TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            async with client:
                if not await _comes_up(server := Server(url, client), process):
                    log.seek(0)
                    raise HdccError(f"{words[0]} did not start: {log.read().decode()[-500:]}")
                yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOPPING_SECONDS)
            process.kill()


async def _comes_up(server: Server, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + STARTING_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            await server.page("/health")
            return True
        await asyncio.sleep(0.1)
    return False
