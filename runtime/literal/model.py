"""The literal engine for a whole model: the stages' interpreters, and a stream's KV cache."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..feeds import Feed, Hidden, Logits, LogProbabilities, Mask, Sampling, Tokens
from ..format.artifact import decode
from ..format.ir import Integers
from ..format.model_file import VERSION, ModelFile, Role
from ..format.trellis import integers_of
from . import boundary
from .arithmetic import Words, trimmed
from .interpreter import Interpreter
from .sampling import adjusted, allowed_tokens, as_q24, log_probabilities, sample
from .step import Notes

CHUNK_TOKENS = PAGE_TOKENS = 64
SLIDING_VERSION = 3
"""Of a saved stream that leaves out what a sliding window has passed."""
KEPT_BYTES = 1 << 29
"""A larger file's blocks and experts are read again for each chunk, so that memory is bounded."""

Made = TypeVar("Made")


class LiteralCache:
    """Everything that a saved stream holds, and the memories that follow from it.

    It shares no pages and keeps no snapshots, which change only the memory and the time that it
    takes. So a carried state goes back to the start.
    """

    def __init__(self, engine: "LiteralModel") -> None:
        self._owner, self._context = engine.owner, engine.context
        self.position = self.settled = 0
        self.ids = np.zeros(0, "<u4")
        self.histories: dict[tuple[int, int], NDArray[Any]] = {}
        self.states: dict[int, Words] = {}
        self._places: dict[tuple[int, int], slice] = {}
        self._windows: dict[tuple[int, int], int] = {}
        """Those of the stages that slide."""
        self._first_held = 0
        """A restored stream lacks their rows before this."""
        for stage in engine.running:
            interpreter = engine.interpreter(stage)
            for index, (dtype, count) in interpreter.histories.items():
                self.histories[stage, index] = np.zeros((0, count), dtype)
            for index in interpreter.histories if len(interpreter.histories) == 1 else ():
                window = engine.artifact(stage).operations[index].parameters.get("window", 0)
                self._windows |= {(stage, index): window} if 0 < window < self._context else {}
            self.states[stage] = np.zeros(interpreter.state_words, np.int32)
            self._places |= {(stage, i): place for i, place in interpreter.carried.items()}
        self.stale: set[int] = set()
        """The stages whose memories are to be worked out again from their histories."""

    def reserve(self, tokens: int) -> None:
        if (missing := tokens - len(self.ids)) > 0:
            more = max(missing, len(self.ids))
            self.ids = np.pad(self.ids, (0, more))
            self.histories = {k: np.pad(h, [(0, more), (0, 0)]) for k, h in self.histories.items()}

    def tokens(self) -> Tokens:
        return self.ids[: self.position].copy()

    def truncate(self, tokens: int) -> None:
        self.position = tokens
        if tokens < self.settled:
            self.forget_states()

    def forget_states(self) -> None:
        """The next call works them out again, from the histories and the tokens."""
        carried = self._carried()
        self.settled, self.stale = min(self.settled, self.position), set(self.states)
        if carried or self._first_in_window(self.settled) < self._first_held:
            self.settled = self._first_held = 0
        for memory in carried.values():
            memory[...] = 0

    def mark(self) -> None:
        pass

    def copy(self) -> "LiteralCache":
        return deepcopy(self)

    def _carried(self) -> dict[tuple[int, int], Words]:
        return {key: self.states[key[0]][place] for key, place in self._places.items()}

    def _first_in_window(self, tokens: int) -> int:
        return max(tokens - max(self._windows.values(), default=0), 0) // PAGE_TOKENS * PAGE_TOKENS

    def _saved(self, version: int) -> list[NDArray[Any]]:
        """Views of the histories and the carried states of a saved stream, in its order."""
        kept = {key: rows[: self.position] for key, rows in self.histories.items()}
        for key in self._windows if version == SLIDING_VERSION else ():
            kept[key] = kept[key][self._first_in_window(self.settled) : self.settled]
        return [array for _, array in sorted((kept | self._carried()).items())]

    def _saves_settled(self, version: int) -> bool:
        return bool(self._places) or version == SLIDING_VERSION

    def save(self) -> bytes:
        version = SLIDING_VERSION if self._windows else VERSION
        counts = [self.position, *self.tokens(), *[self.settled] * self._saves_settled(version)]
        arrays = (array.tobytes() for array in (np.array(counts, "<u4"), *self._saved(version)))
        body = b"".join([b"HDS", bytes([version]), self._owner, *arrays])
        return body + hashlib.sha256(body).digest()

    def restore(self, saved: bytes) -> None:
        """From bytes that the C library has accepted."""
        version, at = saved[3], 4 + len(self._owner)
        self.position = self.settled = int.from_bytes(saved[at : (at := at + 4)], "little")
        self.reserve(self.position)
        self.ids[: self.position] = np.frombuffer(saved, "<u4", self.position, at)
        at += 4 * self.position
        if self._saves_settled(version):
            self.settled = int.from_bytes(saved[at : (at := at + 4)], "little")
        for array in self._saved(version):
            array[...] = np.frombuffer(saved, array.dtype, array.size, at).reshape(array.shape)
            at += array.nbytes
        self._first_held = self._first_in_window(self.settled) * (version == SLIDING_VERSION)
        self.stale = set(self.states)


def _by_stage(file: ModelFile, make: Callable[[int], Made]) -> Callable[[int], Made]:
    kept, latest = cache(make), lru_cache(1)(make)
    if file.size <= KEPT_BYTES:
        return kept
    blocks = {i for i, listed in enumerate(file.listed) if listed.role in (Role.BLOCK, Role.EXPERT)}
    return lambda stage: latest(stage) if stage in blocks else kept(stage)


class LiteralModel:
    def __init__(self, file: ModelFile, context: int, check: Callable[[bytes], object]) -> None:
        """`check` raises if a saved stream is not sound: the C library is the one validator."""
        self.owner, self.context, self._check = file.digest[:16], context, check
        self.artifact = artifact = _by_stage(file, lambda i: decode(file.stage(i).data))
        self.interpreter = _by_stage(file, lambda i: Interpreter(artifact(i).operations))
        self.roles = [listed.role for listed in file.listed]
        self.running = [i for i, role in enumerate(self.roles) if role in (Role.ENTRY, Role.BLOCK)]
        self._blocks = self.running[1:]
        self._heads = [i for i, role in enumerate(self.roles) if role is Role.HEAD]
        self._tables = list(range(self.running[0])) or self._heads

    def new_cache(self, saved: bytes | None = None) -> LiteralCache:
        made = LiteralCache(self)
        if saved is not None:
            self._check(saved)
            made.restore(saved)
        return made

    def size_of(self, caches: Iterable[Any]) -> int:
        held = ([c.ids, *c.histories.values(), *c.states.values()] for c in set(caches))
        return sum(array.nbytes for arrays in held for array in arrays)

    def advance(self, feeds: Sequence[Feed]) -> None:
        for feed in feeds:
            self.settle(feed.cache, feed.cache.position)
            self._run_in_chunks(feed)

    def settle(self, cache: Any, most: int) -> None:
        again = cache.ids[cache.settled : cache.position][:most]
        self._run_in_chunks(Feed(cache, again, np.empty((0, 0), np.float32)))

    def _run_in_chunks(self, feed: Feed) -> None:
        try:
            while len(feed.tokens):
                chunk, feed = feed.split(CHUNK_TOKENS)
                self.run(*chunk)
        except BaseException:  # Only some of the stages may have taken the last chunk.
            feed.cache.forget_states()
            raise

    def draft_step(self, hidden: Hidden, previous: int, token: int) -> tuple[Hidden, Logits]:
        x = np.concatenate([hidden, self.entered(previous), self.entered(token)])
        y = self._run_stateless(len(self.roles), x)
        return y[: len(hidden)], y[len(hidden) :]

    def entered(self, token: int) -> Hidden:
        """What the entry makes of a token at position 0."""
        return self._run_stateless(self.running[0], self._embedding(token).view(np.float32))

    def _run_stateless(self, stage: int, x: Hidden) -> Hidden:
        y = self._run_stage(stage, self._held(stage, x.view(np.int32)[None]), None, 0, None)
        return y.reshape(-1).view(np.float32)

    def sample(
        self,
        logits: Logits,
        sampling: Sampling,
        position: int,
        history: Tokens | None = None,
        prompt_length: int = 0,
        mask: Mask | None = None,
    ) -> int:
        past = np.asarray(() if history is None else history, np.uint32)
        z = adjusted(as_q24(logits), sampling, past, prompt_length)
        return sample(z, allowed_tokens(logits, sampling, mask), sampling, position)

    def log_probabilities(self, logits: Logits, token: int, top: int) -> LogProbabilities:
        return log_probabilities(as_q24(logits), token, top)

    def run(
        self,
        held: LiteralCache,
        tokens: Tokens,
        logits: Logits,
        hidden: Hidden | None = None,
        notes: dict[int, Notes] | None = None,
    ) -> None:
        """Takes the tokens after the settled ones, and fills the rows for the last of them.

        `notes` collects a trace, for each stage that it has a key for.
        """
        notes, end = notes or {}, held.settled + len(tokens)
        held.reserve(end)
        held.ids[held.settled : end] = tokens
        x = np.stack([self._embedding(token) for token in tokens.tolist()])
        for stage in self.running:
            x = self._run_stage(stage, self._held(stage, x), held, held.settled, notes.get(stage))
        held.position, held.settled = max(held.position, end), end
        x, at = x[len(x) - len(logits) :], 0
        if hidden is not None:
            hidden[...] = x.view(np.float32)
        for stage in self._heads if len(logits) else ():
            x = self._held(stage, x)
            y = self._run_stage(stage, x, held, end - len(x), notes.get(stage))
            logits[:, at : at + y.shape[1]] = y.view(np.float32)
            at += y.shape[1]

    def _embedding(self, token: int) -> Words:
        """A row of the tables, as float32 bit patterns."""
        for stage in self._tables:
            operations = self.artifact(stage).operations
            if token < (op := operations[-1]).width:
                break
            token -= op.width
        row = integers_of(op, operations[op.arguments[0]].width, slice(token, token + 1))[0]
        weights = row.astype(np.int64) * int(op.tables["multipliers"][token])
        return boundary.to_floats(weights, int(op.tables["exponents"][token]) + 24)

    def _expert(self, number: int, x: Integers, position: int) -> Integers:
        interpreter = self.interpreter(self._heads[-1] + 1 + number)
        return trimmed(interpreter.run(x[None], position, np.zeros(0, np.int32))[-1][0])

    def _held(self, stage: int, x: Words) -> Words:
        """Clamps float32 bit patterns to the stage's limit. Unsigned, they sort by magnitude."""
        artifact = self.artifact(stage)
        limit = (artifact.input_bits - 24 + artifact.exponent + 127) << 23
        return np.asarray(np.minimum(x & 0x7FFFFFFF, limit) | x & -0x80000000)

    def _run_stage(
        self, stage: int, x: Words, held: LiteralCache | None, position: int, notes: Notes | None
    ) -> Words:
        interpreter, exponent = self.interpreter(stage), self.artifact(stage).exponent
        histories, state = {}, np.zeros(0, np.int32)
        if held is not None:
            histories = {index: held.histories[stage, index] for index in interpreter.histories}
            state = held.states.get(stage, state)
            if stage in held.stale:
                interpreter.replay(histories, position, state)
                held.stale.remove(stage)
        u = boundary.from_floats(x.ravel(), exponent).reshape(x.shape)
        last = interpreter.run(u, position, state, notes, histories, self._expert)[-1]
        y = boundary.to_floats(last.ravel(), exponent)
        if stage in self._blocks:
            y = boundary.add_floats(x.ravel(), y)
        y = y.reshape(last.shape)
        if notes is not None:
            notes.around(x, y)
        return y
