"""The one thread that drives the scheduler, and how its steps reach the event loop."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from ...runtime.generation import Generation, Request, Scheduler, Step
from ...runtime.heap import release_freed_memory
from .errors import ApiError, as_api_error
from .metrics import Totals

PAUSE_PER_STREAM = 0.006
LONGEST_PAUSE = 0.1
"""Seconds between deliveries. A write costs the server and its client more than a token costs a
small model, so the more streams there are, the more tokens go into each write."""
IDLE_SECONDS = 0.25
MEASURE_SECONDS = 0.5
"""While replies are written, the cache's size in the metrics is at most about so old."""


class Ticket:
    """One HTTP request's generations. The worker adds steps, and the event loop takes them."""

    def __init__(self, requests: Sequence[Request], streamed: bool) -> None:
        self.requests, self.streamed = requests, streamed
        self.generations: list[Generation] = []
        self.steps: list[deque[Step]] = [deque() for _ in requests]
        self.error: ApiError | None = None
        self.loop, self.ready = asyncio.get_running_loop(), asyncio.Event()
        self.has_text = False


class Worker:
    """Its methods are called from the event loop. Only its own thread touches the scheduler."""

    def __init__(self, new_scheduler: Callable[[], Scheduler]) -> None:
        self._new_scheduler = new_scheduler
        self._scheduler = new_scheduler()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._owners: dict[Generation, tuple[Ticket, deque[Step]]] = {}
        self._undelivered: set[Ticket] = set()
        self._delivered_at = self._measured_at = 0.0
        self._finished = False
        self.closing = False
        """Once this is set, nothing new is taken."""
        self.totals = Totals()

    def check_fits(self, request: Request) -> None:
        """Any thread may call this."""
        self._scheduler.check_fits(request)

    def submit(self, ticket: Ticket) -> None:
        if self.closing:
            raise _shutting_down()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="hdcc-scheduler", daemon=True)
            self._thread.start()
        self._inbox.put(partial(self._start, ticket))

    def cancel(self, ticket: Ticket) -> None:
        self._inbox.put(partial(self._cancel, ticket))

    async def close(self) -> None:
        """End all that is running with an error, once the current pass is over."""
        self.closing = True
        if self._thread is not None:
            self._inbox.put(self._finish)
            await asyncio.to_thread(self._thread.join)

    def _run(self) -> None:
        while not self._finished:
            try:
                if self._scheduler.busy and self._inbox.empty():
                    self._deliver(self._scheduler.step())
                else:
                    self._next_order()()
            except Exception as error:
                # The scheduler reports a request's own error as a step. After any other, its
                # state is unknown, so a new one takes over.
                self._fail_all(as_api_error(error))
                self._scheduler = self._new_scheduler()
                self.totals.running = self.totals.waiting = self.totals.cache_bytes = 0

    def _next_order(self) -> Callable[[], None]:
        try:
            return self._inbox.get(timeout=IDLE_SECONDS)
        except Empty:
            release_freed_memory()
            return self._inbox.get()

    def _start(self, ticket: Ticket) -> None:
        try:
            for request, steps in zip(ticket.requests, ticket.steps, strict=True):
                generation = self._scheduler.submit(request)
                ticket.generations.append(generation)
                self._owners[generation] = ticket, steps
        except Exception as error:
            ticket.error = as_api_error(error)
            _wake([ticket])
        self._count_replies()

    def _cancel(self, ticket: Ticket) -> None:
        for generation in ticket.generations:
            if generation in self._owners:
                generation.cancel()

    def _deliver(self, stepped: Sequence[tuple[Generation, Step]]) -> None:
        """A stream's first text and every ending go at once. The rest waits for the pause."""
        due: set[Ticket] = set()
        for generation, step in stepped:
            ticket, steps = self._owners[generation]
            steps.append(step)
            self.totals.generated_tokens += step.token is not None
            if step.finish is not None:
                del self._owners[generation]
                self.totals.count(generation)
                due.add(ticket)
            elif ticket.streamed and ticket.has_text:
                self._undelivered.add(ticket)
            elif ticket.streamed and step.text:
                ticket.has_text = True
                due.add(ticket)
        now = time.monotonic()
        pause = min(PAUSE_PER_STREAM * len(self._undelivered), LONGEST_PAUSE)
        if now - self._delivered_at >= pause or not self._owners:
            due |= self._undelivered
            self._undelivered.clear()
            self._delivered_at = now
        self._count_replies()
        if due or now - self._measured_at >= MEASURE_SECONDS:
            self.totals.cache_bytes, self._measured_at = self._scheduler.cache_size(), now
        _wake(due)

    def _count_replies(self) -> None:
        self.totals.running = self._scheduler.running
        self.totals.waiting = self._scheduler.waiting

    def _fail_all(self, error: ApiError) -> None:
        tickets = [ticket for ticket, _ in self._owners.values()]
        self._owners.clear()
        self._undelivered.clear()
        for ticket in tickets:
            ticket.error = error
        _wake(tickets)

    def _finish(self) -> None:
        self._finished = True
        self._fail_all(_shutting_down())


def _wake(tickets: Collection[Ticket]) -> None:
    """One call into the event loop serves all of its tickets."""

    def wake(loop: asyncio.AbstractEventLoop) -> None:
        for ticket in tickets:
            if ticket.loop is loop:
                ticket.ready.set()

    for loop in {ticket.loop for ticket in tickets}:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(wake, loop)


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")
