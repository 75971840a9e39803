"""One request's life, in any API: admission, preparation, and the answer, streamed or whole."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from ...runtime import Model
from . import limits
from .apis.base import Body, Writer
from .errors import ApiError, as_api_error
from .guard import check_key
from .reply import Choice, Reply, Update
from .wire import error_response, parse_json, read_body, to_json
from .worker import Ticket, Worker

T = TypeVar("T")
PREPARING_THREADS = 4
KEEP_ALIVE_SECONDS = 15
"""A stream that is silent for so long gets a comment, so that proxies keep it open."""
STEPS_PER_UPDATE = 256


class Service:
    """What all requests share."""

    def __init__(
        self, model: Model, name: str, worker: Worker, capacity: int, api_key: str | None
    ) -> None:
        self.model, self.name, self.worker, self.api_key = model, name, worker, api_key
        self.capacity, self._taken = capacity, 0
        self._threads = ThreadPoolExecutor(PREPARING_THREADS, "hdcc-prepare")

    def admit(self, places: int, held: ExitStack) -> None:
        """A choice holds a place until its answer is sent, which bounds what the server holds."""
        if self._taken + places > self.capacity:
            reason = f"the server is full, at {self.capacity} replies running or waiting"
            raise ApiError(429, f"{reason}: try again shortly")
        self._taken += places
        held.callback(self._release, places)

    def _release(self, places: int) -> None:
        self._taken -= places

    async def off_loop(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


class Endpoint:
    """The ASGI application of one API's route."""

    def __init__(self, service: Service, api: type[Body]) -> None:
        self.service, self.api = service, api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            with ExitStack() as held, suppress(ClientDisconnect):
                check_key(request.headers, self.service.api_key)
                self.service.admit(1, held)
                answer = self.answer(await read_body(request), _impatient(send), held)
                await _unless_disconnected(answer, receive)
        except Exception as error:
            response = error_response(as_api_error(error), scope)
            # The traceback is in a cycle with the task, and would keep the body until a collection.
            error.__traceback__ = None
            await response(scope, receive, send)

    async def answer(self, data: bytes, send: Send, held: ExitStack) -> None:
        service = self.service
        writer, streamed = await service.off_loop(self._prepare, data)
        del data
        choices = writer.reply.choices
        service.admit(len(choices) - 1, held)
        ticket = Ticket([choice.request for choice in choices], streamed)
        service.worker.submit(ticket)
        held.callback(service.worker.cancel, ticket)
        await (_stream if streamed else _whole)(ticket, writer, send)

    def _prepare(self, data: bytes) -> tuple[Writer, bool]:
        model, body = self.service.model, self.api.checked(parse_json(data))
        job = body.job()
        choices = job.choices(model)
        if len(choices) > self.service.capacity:
            raise ApiError(400, f"this server holds at most {self.service.capacity} replies", "n")
        for choice in choices:
            self.service.worker.check_fits(choice.request)
        reply = Reply(model, self.service.name, choices, job.n, job.receipt)
        return body.writer(reply, job), body.stream


class TokenCountEndpoint(Endpoint):
    """Anthropic's `count_tokens`, which prepares a prompt and runs nothing."""

    async def answer(self, data: bytes, send: Send, held: ExitStack) -> None:
        await _send_json(send, {"input_tokens": await self.service.off_loop(self._count, data)})

    def _count(self, data: bytes) -> int:
        return self.api.checked(parse_json(data)).job().count_tokens(self.service.model)


async def _unless_disconnected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnect())
    watching.add_done_callback(lambda _: working.cancel())
    try:
        await working
    except asyncio.CancelledError:
        if not watching.done():
            raise
    finally:
        watching.cancel()


def _impatient(send: Send) -> Send:
    """A client that stops reading is treated as one that has left."""

    async def timed(message: Message) -> None:
        try:
            async with asyncio.timeout(limits.STALL_SECONDS):
                await send(message)
        except OSError:  # this includes the TimeoutError
            raise ClientDisconnect from None

    return timed


def _updates(ticket: Ticket, reply: Reply) -> Iterator[tuple[Choice, Update]]:
    """Take what has piled up, up to a size, and leave the ticket ready if there is more."""
    ticket.ready.clear()
    if ticket.error is not None:
        raise ticket.error
    if not any(ticket.steps):
        return
    for choice, generation in zip(reply.choices, ticket.generations, strict=True):
        choice.generation = generation
    for choice, waiting in zip(reply.choices, ticket.steps, strict=True):
        steps = [waiting.popleft() for _ in range(min(len(waiting), STEPS_PER_UPDATE))]
        if not steps:
            continue
        if waiting:
            ticket.ready.set()
        if steps[-1].finish and choice.generation.error:
            raise choice.generation.error
        yield choice, choice.take(steps)


def _is_finished(reply: Reply) -> bool:
    return all(choice.finish for choice in reply.choices)


async def _whole(ticket: Ticket, writer: Writer, send: Send) -> None:
    while not _is_finished(writer.reply):
        await ticket.ready.wait()
        for _ in _updates(ticket, writer.reply):
            pass
    await _send_json(send, writer.whole())


async def _send_json(send: Send, content: object) -> None:
    body = to_json(content).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _stream(ticket: Ticket, writer: Writer, send: Send) -> None:
    headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
    headers += [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    started = ended = False
    while not ended:
        with suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                await ticket.ready.wait()
        events = [] if ticket.ready.is_set() else [": waiting\n\n"]
        try:
            for choice, update in _updates(ticket, writer.reply):
                if not started:
                    events += writer.start()
                    started = True
                events += writer.update(choice, update)
            if ended := _is_finished(writer.reply):
                events += writer.end()
        except Exception as error:
            events += writer.fail(as_api_error(error))
            ended = True
        body = "".join(events).encode()
        await send({"type": "http.response.body", "body": body, "more_body": not ended})
