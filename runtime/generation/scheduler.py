"""The generation loop: continuous batching, with chunked prefill and a prefix cache.

A position's logits depend only on the tokens up to it. So whatever is decided here, such as which
replies share a pass or where a prompt is cut, changes the time and never a reply.
"""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ..errors import ContextError, HdccError
from ..fast.guessing import MOST_GUESSES, MOST_REPLIES, GuessedPass, Guesser, Reply
from ..fast.model import WAY_BACK
from ..feeds import Feed, Logits
from ..model_stream import ROUND_TOKENS, ModelStream, check_owner, common_prefix, feed_streams
from ..permits import holding
from .generation import Generation, Step
from .prefix_cache import Prefix, PrefixCache
from .request import Request

if TYPE_CHECKING:
    from ..model import Model

DEFAULT_CACHE_BYTES = 4 << 30
PAGE_TOKENS = 64
"""A KV cache grows by pages of so many tokens, and streams share whole pages."""
PASS_TOKENS = 96
"""For each thread, the tokens of a pass while some reply is waiting for its next one."""
UNSURE_TOKENS = 64
"""A later prompt may rewrite the end of this one, as a chat template does with the start of a
reply. So a recurrent state's snapshot is taken this far before the end."""

Steps = list[tuple[Generation, Step]]


@dataclass(eq=False)
class Job:
    generation: Generation
    stream: ModelStream
    lent: bool
    """Whether the stream is the caller's, who keeps it."""
    guesser: Guesser | None
    moves: int = 0
    """The stream's count after this job last moved it."""
    snapshot_at: int | None = None
    pauses: set[int] = field(default_factory=set)
    """Where a piece of the prompt must end, for a snapshot or for another job to copy it there."""
    leader: "Job | None" = None
    """A running job that is about to read this one's first `shared` tokens."""
    shared: int = 0
    shares_last_page: bool = False

    @property
    def unread(self) -> int:
        return len(self.generation.sequence) - self.stream.position

    @property
    def prefix(self) -> Prefix:
        return Prefix(self.stream, self.generation.sequence[: self.stream.position])

    @property
    def reply(self) -> Reply:
        generation, request = self.generation, self.generation.request
        assert self.guesser
        most = min(request.max_tokens - len(generation.tokens) - 1, MOST_GUESSES)
        token, forced = int(generation.sequence[-1]), generation.forced_tokens()[:most]
        temperature = request.sampling.temperature
        return Reply(self.guesser, self.stream.cache, token, most, temperature, forced)


class Scheduler:
    """One thread calls `submit` and `step`.

    The KV caches of running and of finished replies take at most `cache_bytes` together. To stay
    within that, finished ones are dropped first, and then the latest replies wait. With None there
    is no limit, and no finished stream is kept.
    """

    def __init__(
        self, model: "Model", max_running: int = 64, cache_bytes: int | None = DEFAULT_CACHE_BYTES
    ) -> None:
        if max_running < 1:
            raise HdccError(f"at least one reply must be able to run, not {max_running}")
        self.model, self.max_running, self.cache_bytes = model, max_running, cache_bytes
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._finished = PrefixCache()
        self._full = False
        """Whether memory ran short. Then no job starts until one has finished."""
        self._empty = model.stream()
        self._stream_bytes = self._page_bytes = 0
        if cache_bytes is not None:
            self._measure_sizes()
        self._logits = np.empty((max_running + MOST_GUESSES, model.vocabulary), np.float32)

    def _measure_sizes(self) -> None:
        """Those of an empty stream, which a snapshot is no larger than, and of a page."""
        size_of, trial = self.model.engine.size_of, self._empty.copy()
        self._stream_bytes = size_of([trial.cache])
        trial([0])
        page = size_of([trial.cache]) - self._stream_bytes
        self._page_bytes = max(page, PAGE_TOKENS * self.model.bytes_per_token)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def cache_size(self) -> int:
        """In bytes, with each shared page counted once."""
        streams = [*self._finished.streams, *(job.stream for job in self._running)]
        return self.model.engine.size_of([stream.cache for stream in streams])

    def check_fits(self, request: Request) -> None:
        """Refuses a prompt that is over the budget by itself. Any thread may call this."""
        size = self._growth(0, len(request.prompt)) + self._most_beside_pages
        if self.cache_bytes is not None and size > self.cache_bytes:
            raise self._over_budget(len(request.prompt))

    def submit(
        self,
        request: Request,
        stream: ModelStream | None = None,
        with_text: bool = True,
        speculate: bool = True,
    ) -> Generation:
        """A `stream` keeps what it has in common with the prompt, and is left after the reply."""
        self.check_fits(request)
        if stream:
            check_owner(self.model, stream)
        generation = Generation(self.model, request, with_text)
        guesser = self.model.guesser() if speculate and self.model.speculates else None
        self._waiting.append(Job(generation, stream or self._empty, stream is not None, guesser))
        return generation

    def step(self) -> Steps:
        """One pass over the weights: the next token of each reply, and pieces of new prompts."""
        steps: Steps = []
        for job in [*self._running, *self._waiting]:
            if job.generation.cancelled or not job.generation.request.max_tokens:
                reason = job.generation.end("cancelled" if job.generation.cancelled else "length")
                self._report(job, reason, steps)
        try:
            self._admit()
            while self._running and not self._make_room():
                self._put_back(self._over_budget(len(self._running[0].generation.sequence)), steps)
            self._pass(steps)
        except MemoryError as error:
            if not self._finished.evict():
                self._put_back(error, steps)
        return steps

    def _report(self, job: Job, step: Step, steps: Steps) -> None:
        steps.append((job.generation, step))
        if not step.finish:
            return
        (self._running if job in self._running else self._waiting).remove(job)
        self._full = False
        if self.cache_bytes is not None and not job.lent and job.stream.position:
            job.stream.cache.truncate(job.stream.position)  # Frees any page that guesses took.
            self._finished.add(*job.prefix)

    def _admit(self) -> None:
        for job in list(self._waiting):
            if self._full or len(self._running) == self.max_running:
                return
            if job.leader in self._running and job.leader.stream.position < job.shared:
                continue
            job.leader, known = None, job.generation.sequence[:-1]
            source, shared = job.stream, 0
            if not job.lent:
                running = (other.prefix for other in self._running if not other.lent)
                found, shared = self._finished.longest(known, running)
                if self._follow(job, shared):
                    continue
                source = found or source
            owed = self._growth(shared - shared % PAGE_TOKENS, len(known) + 1)
            stream = source if job.lent else source.copy()
            if not self._make_room(owed + self._most_beside_pages) and self._running:
                return
            self._start(job, stream)

    def _follow(self, job: Job, cached: int) -> bool:
        """Has it wait for a job that is about to read pages that both need."""
        known = job.generation.sequence[:-1]
        for other in self._running:
            if other.unread > 1 and not other.lent:
                shared = common_prefix(other.generation.sequence[:-1], known)
                if shared // PAGE_TOKENS > cached // PAGE_TOKENS:
                    job.leader, job.shared = other, shared
                    if self.model.needs_snapshots:
                        other.pauses.add(shared)
                    return True
        return False

    def _start(self, job: Job, stream: ModelStream) -> None:
        generation, before = job.generation, stream.position
        sequence = generation.sequence
        kept = stream.rewind_to(sequence[:-1])
        job.stream, job.moves, job.shares_last_page = stream, stream.moves, kept % PAGE_TOKENS > 0
        if not generation.tokens:
            generation.cached_tokens = kept - stream.unsettled
        sure = max(kept, len(sequence) - UNSURE_TOKENS)
        # Going back takes a snapshot by itself, and one more token only continues a reply.
        wanted = sure > kept or before == kept < len(sequence) - 1
        if wanted and self.model.needs_snapshots and (job.lent or self.cache_bytes is not None):
            job.snapshot_at = sure
            job.pauses.add(sure)
        self._waiting.remove(job)
        self._running.append(job)

    def _growth(self, start: int, end: int) -> int:
        """The most bytes that a stream gains between these positions."""
        model, pages = self.model, -(-end // PAGE_TOKENS) - -(-start // PAGE_TOKENS)
        # A window is kept at the end and at two snapshots, besides the piece that is being read.
        held = 3 * (model.window + 2 * PAGE_TOKENS) + WAY_BACK + ROUND_TOKENS * model.threads
        freed = max(pages * PAGE_TOKENS - held, 0) * model.sliding_bytes_per_token
        return pages * self._page_bytes - freed

    @property
    def _most_beside_pages(self) -> int:
        """A stream's own state, and its two snapshots."""
        return self._stream_bytes * (3 if self.model.needs_snapshots else 1)

    def _over_budget(self, tokens: int) -> ContextError:
        return ContextError(
            f"the KV cache of {tokens} tokens does not fit in its budget "
            f"of {self.cache_bytes:,} bytes"
        )

    def _make_room(self, more: int = 0) -> bool:
        """For the tokens that running jobs have yet to read, and for `more` bytes."""
        if self.cache_bytes is None:
            return True
        for job in self._running:
            more += self._growth(job.stream.position, len(job.generation.sequence))
            more += self._stream_bytes * (
                (job.snapshot_at is not None) + (job.stream.unsettled > 0)
            )
        copied = self._page_bytes * sum(job.shares_last_page for job in self._running)
        while (more or copied) and (size := self.cache_size() + more) + copied > self.cache_bytes:
            if not self._finished.evict():  # A lone stream now shares no page.
                return len(self._running) == 1 and size <= self.cache_bytes
        return True

    def _put_back(self, why: Exception, steps: Steps) -> None:
        """Frees the latest job's stream, to read its tokens again later. A lone job fails."""
        job = (self._running or self._waiting)[-1]
        if len(self._running) < 2 or job.lent:
            self._report(job, job.generation.fail(why), steps)
        else:
            self._running.pop()
            self._full = True
            self._waiting.appendleft(Job(job.generation, self._empty, False, job.guesser))

    def _pieces(self) -> dict[Job, int]:
        """How many tokens each job reads in this pass.

        Short prompts go first, and the oldest always gets half of the room, so that none starves.
        """
        pieces, reading = {}, []
        for job in self._running:
            if job.unread == 1 and not (self.model.needs_snapshots and job.stream.unsettled):
                pieces[job] = 1
            else:
                reading.append(job)
        if not reading:
            return pieces
        most = self.model.threads * (PASS_TOKENS if pieces else ROUND_TOKENS)
        room = max(most - len(pieces), most // 2)
        turns = [(reading[0], room // 2)]
        turns += [(job, room) for job in sorted(reading, key=lambda job: job.unread)]
        for job, share in turns:
            position = job.stream.position
            wanted = min([job.unread, *(at - position for at in job.pauses if at > position)])
            given = min(wanted + job.stream.unsettled - pieces.get(job, 0), share, room)
            if given:
                pieces[job] = pieces.get(job, 0) + given
                room -= given
        return pieces

    def _pass(self, steps: Steps) -> None:
        for job in [job for job in self._running if job.stream.moves != job.moves]:
            moved = HdccError("the stream was moved by another call while this one was writing")
            self._report(job, job.generation.fail(moved), steps)
        pieces = self._pieces()
        if self.model.needs_snapshots:
            left = {job: self._prepare_state(job, count) for job, count in pieces.items()}
            pieces = {job: count for job, count in left.items() if count > 0}
        decoding = all(job.unread == 1 and job.guesser for job in self._running)
        try:
            if decoding and 0 < len(pieces) <= MOST_REPLIES:
                holding(
                    [job.stream.permit for job in pieces], lambda: self._guess([*pieces], steps)
                )
            else:
                self._feed(pieces, steps)
        finally:
            for job in pieces:
                job.moves = job.stream.moves

    def _feed(self, pieces: dict[Job, int], steps: Steps) -> None:
        feeds, used = {}, 0
        for job, count in pieces.items():
            unread = job.generation.sequence[job.stream.position :]
            logits = self._logits[used : (used := used + (count == len(unread)))]
            feeds[job] = Feed(job.stream.cache, unread[:count], logits)
        feed_streams(self.model, [job.stream for job in feeds], list(feeds.values()))
        for job, feed in feeds.items():
            job.shares_last_page = False
            for row in feed.logits:
                self._take(job, row, steps)

    def _guess(self, jobs: list[Job], steps: Steps) -> None:
        """A pass of speculative decoding. Each reply goes on for as long as its guesses hold."""
        cost, start = self.model.pass_cost, time.perf_counter()
        guessed = GuessedPass([job.reply for job in jobs], cost.token, cost.draft_step)
        drafting, guesses, more = time.perf_counter() - start, guessed.guesses, 0
        for job, own in zip(jobs, guesses, strict=True):
            job.stream.moves += 1
            if own and self.cache_bytes is not None:
                end = job.stream.position + 1
                more += self._growth(end, end + own)
        if more and not self._make_room(more):
            guessed.drop_guesses()
            guesses = guessed.guesses
        start = time.perf_counter()
        guessed.check(self._logits)
        seconds = time.perf_counter() - start
        cost.record(len(jobs) + sum(guesses), seconds, guessed.draft_steps, drafting)
        for index, job in enumerate(jobs):
            job.shares_last_page = False
            job.generation.guesses += guesses[index]
            token = self._take(job, guessed.logits(index), steps)
            while token is not None and (row := guessed.follow(index, token)) is not None:
                job.generation.guesses_held += 1
                token = self._take(job, row, steps)

    def _take(self, job: Job, logits: Logits, steps: Steps) -> int | None:
        """Returns the reply's next token, unless the reply has ended."""
        try:
            step = job.generation.take(logits)
        except HdccError as error:
            step = job.generation.fail(error)
        self._report(job, step, steps)
        return None if step.finish else step.token

    def _prepare_state(self, job: Job, count: int) -> int:
        """A recurrent state may have tokens to read again first. Returns the rest of `count`."""
        stream, unsettled = job.stream, job.stream.unsettled
        if unsettled >= count:
            stream.settle(count)
        elif stream.position == job.snapshot_at:
            stream.mark()
            job.snapshot_at = None
        return count - unsettled
