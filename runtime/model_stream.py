"""A whole model's streams: one sequence each, with its KV cache."""

import threading
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .errors import ContextError, InputError
from .feeds import Cache, Feed, Logits, Tokens, as_tokens, in_rounds
from .permits import Permit, Result, holding

if TYPE_CHECKING:
    from .model import Model

ROUND_TOKENS = 576
"""For each thread, the most that one call into the engine takes. Python can be interrupted only
between calls."""


def as_sequence(tokens: ArrayLike, vocabulary: int) -> Tokens:
    ids = as_tokens(tokens, vocabulary)
    if not ids.size:
        raise InputError("the prompt is empty: a model needs at least one token")
    if ids.ndim != 1:
        raise InputError(f"the tokens have shape {list(ids.shape)}; expected one sequence")
    return ids


def check_room(model: "Model", position: int, tokens: int) -> None:
    if position + tokens > model.context:
        parts = f" ({position} so far, and {tokens} more)" if position else ""
        raise ContextError(
            f"{position + tokens} tokens{parts} do not fit in the model's context "
            f"of {model.context}"
        )


def common_prefix(one: Tokens, other: Tokens) -> int:
    """How many tokens the two start with in common."""
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


def check_owner(model: "Model", stream: "ModelStream") -> None:
    if stream.model is not model:
        raise InputError("a stream belongs to another model: restore it in this one")


def feed_streams(model: "Model", streams: Sequence["ModelStream"], feeds: Sequence[Feed]) -> None:
    """Gives each stream its feed. After an error or an interruption, none has moved."""

    def feed() -> None:
        positions = [stream.position for stream in streams]
        for position, own in zip(positions, feeds, strict=True):
            check_room(model, position, len(own.tokens))
        most = ROUND_TOKENS * model.threads
        try:
            for stream in streams:
                while model.needs_snapshots and stream.unsettled > most:
                    model.engine.settle(stream.cache, most)
                stream.moves += 1
            for some in in_rounds(feeds, most):
                model.engine.advance(some)
        except BaseException:
            for stream, position in zip(streams, positions, strict=True):
                stream.cache.truncate(position)
            raise

    for stream in streams:
        check_owner(model, stream)
    holding([stream.permit for stream in streams], feed)


class ModelStream:
    """One sequence: its KV cache and mesh memories. An error leaves it as it was."""

    def __init__(self, model: "Model", cache: Cache) -> None:
        self.model, self.cache = model, cache
        self.permit: Permit = [None]
        self.moves = 0
        """Counts the calls that changed its tokens, so that a generation can see another's."""
        self._readers = threading.Lock()

    def __call__(self, tokens: ArrayLike, last: bool = False) -> Logits:
        """The logits of the next tokens, [tokens, vocabulary]; with `last`, only [vocabulary]."""
        ids = as_sequence(tokens, self.model.vocabulary)
        logits = np.empty((1 if last else len(ids), self.model.vocabulary), np.float32)
        feed_streams(self.model, [self], [Feed(self.cache, ids, logits)])
        return logits[0] if last else logits

    def _alone(self, work: Callable[[], Result]) -> Result:
        with self._readers:  # Calls that only read wait for each other.
            return holding([self.permit], work)

    @property
    def position(self) -> int:
        """How many tokens it has taken."""
        return self.cache.position

    @property
    def unsettled(self) -> int:
        """How many of them have to be read again, after a truncation."""
        return self.cache.position - self.cache.settled

    @property
    def tokens(self) -> Tokens:
        return self._alone(self.cache.tokens)

    def truncate(self, tokens: int) -> None:
        """Keep the first `tokens`, exactly as if no later one had been given.

        A recurrent state, such as Qwen3.5's, cannot be wound back, and a sliding window only a
        short way. The next call then first reads the tokens since the last snapshot again, or else
        all of them, and takes a snapshot there.
        """

        def cut() -> None:
            if not (isinstance(tokens, Integral) and 0 <= tokens <= self.position):
                raise InputError(f"the stream has {self.position} tokens, and cannot keep {tokens}")
            if tokens < self.position:
                self.moves += 1
                self.cache.truncate(int(tokens))

        self._alone(cut)

    def rewind_to(self, tokens: ArrayLike) -> int:
        """Keep as much as agrees with the start of `tokens`, and say how many tokens that is."""
        kept = common_prefix(self.tokens, as_tokens(tokens, self.model.vocabulary).ravel())
        self.truncate(kept)
        return kept

    def mark(self) -> None:
        """Take a snapshot, in place of the last that was asked for, to go back to here quickly."""
        self._when_settled(self.cache.mark)

    def settle(self, most: int) -> None:
        """Read up to `most` of the `unsettled` tokens again now, and not in the next call."""
        self._alone(lambda: self.model.engine.settle(self.cache, most))

    def _when_settled(self, work: Callable[[], Result]) -> Result:
        def settled() -> Result:
            while self.unsettled:
                self.model.engine.settle(self.cache, ROUND_TOKENS * self.model.threads)
            return work()

        return self._alone(settled)

    def copy(self) -> "ModelStream":
        """The two share the pages of the KV cache that neither has changed."""
        return ModelStream(self.model, self._alone(self.cache.copy))

    def save(self) -> bytes:
        """Bytes for `model.stream(saved)`, in any process and either engine. They hold its text."""
        return self._when_settled(self.cache.save)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelStream":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.model.stream, (self.save(),)
