"""The C library's speculative decoding: a guesser for each reply, and the pass that checks them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..feeds import Logits
from .model import FLOATS, IDS, FastModel
from .native import ffi, lib

MOST_GUESSES: int = lib.HDCC_MOST_GUESSES
MOST_REPLIES: int = lib.HDCC_MOST_REPLIES
REPLIES, COSTS = ffi.typeof("hdcc_reply[]"), ffi.typeof("hdcc_costs *")


class Guesser:
    def __init__(self, model: FastModel, draft: FastModel | None) -> None:
        made = ffi.new("hdcc_guesser **")
        if lib.hdcc_guesser_create(model.handle, draft.handle if draft else ffi.NULL, made):
            raise MemoryError("there is no room to guess ahead")
        self.model, self.draft = model, draft
        self.handle = ffi.gc(made[0], lib.hdcc_guesser_free)


class Reply(NamedTuple):
    """The fields that a caller sets in an `hdcc_reply`."""

    guesser: Guesser
    cache: Any
    token: int
    most: int
    temperature: int
    forced: Sequence[int]


class GuessedPass:
    """Making it chooses the guesses. The replies' guessers all have one model, and one draft."""

    def __init__(self, replies: Sequence[Reply], token_cost: float, step_cost: float) -> None:
        self._model, draft = replies[0].guesser.model, replies[0].guesser.draft
        self._owners = replies  # The C structures do not keep their handles alive.
        forced = [ffi.new(IDS, own.forced) if own.forced else ffi.NULL for own in replies]
        fields = [
            (own.guesser.handle, own.cache.handle, *own[2:5], ids, len(own.forced))
            for own, ids in zip(replies, forced, strict=True)
        ]
        self._replies = table = ffi.new(REPLIES, fields)

        def guess(drafting: Any) -> None:
            costs = ffi.new(COSTS, (token_cost, step_cost))
            self._model.call(lib.hdcc_guess, drafting, table, len(table), costs)

        if draft:
            draft.call(guess)
        else:
            guess(ffi.NULL)

    @property
    def guesses(self) -> list[int]:
        """How many each reply has."""
        return [reply.guesses for reply in self._replies]

    @property
    def draft_steps(self) -> int:
        return sum(reply.draft_steps for reply in self._replies)

    def drop_guesses(self) -> None:
        for reply in self._replies:
            reply.guesses = 0

    def check(self, logits: Logits) -> None:
        """Advances each stream by its reply's token."""
        self._logits, self._first = logits, ffi.from_buffer(FLOATS, logits)
        self._model.call(lib.hdcc_check, self._replies, len(self._replies), self._first)

    def logits(self, index: int) -> Logits:
        """Those that follow a reply's token."""
        return self._row(self._replies[index].logits)

    def follow(self, index: int, token: int) -> Logits | None:
        """If the token was guessed, advances the stream by it and gives the logits that follow."""
        reply, workspaces = self._replies[index], self._model.workspaces
        row = workspaces.call(lib.hdcc_follow, reply.guesser, reply.stream, token)
        return self._row(row) if row else None

    def _row(self, pointer: Any) -> Logits:
        row: Logits = self._logits[(pointer - self._first) // self._logits.shape[1]]
        return row
