"""Where speculative decoding's guesses come from. None of them can change a reply."""

import math
import time
from collections.abc import Hashable, Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..errors import HdccError
from ..feeds import Sampling
from .generation import Q24, Generation

if TYPE_CHECKING:
    from ..model import Model

LONGEST_MATCH = 8
"""Lookup trusts a longer match no more than one of this length."""
CONFIDENCE_STEPS = 8
ID_BYTES = 4


class Guess(NamedTuple):
    token: int
    kind: Hashable
    """Guesses of one kind share a record of how often they hold."""
    prior: float
    """The chance that it holds, if those before it do, until there is a record."""


class Source(Protocol):
    """It serves one reply."""

    def guesses(self) -> Iterator[Guess]:
        """The tokens that may come next, each after the one before."""


class Forced:
    """The tokens that a grammar leaves no choice about."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def guesses(self) -> Iterator[Guess]:
        return (Guess(token, "forced", 1.0) for token in self._generation.forced_tokens())


class Lookup:
    """Prompt lookup: what followed the last time that the text ended as it does now."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._text = bytearray()
        """The token ids' bytes, which Python searches quickly."""
        self._end = self._length = 0
        """Where the match ends, in tokens, and how long it is."""

    def guesses(self) -> Iterator[Guess]:
        sequence, known = self._generation.sequence, len(self._text) // ID_BYTES
        self._text += (new := sequence[known:].tobytes())
        if self._length >= LONGEST_MATCH and self._text.startswith(new, ID_BYTES * self._end):
            self._end += len(sequence) - known
        else:
            self._search()
        # A match may run on past the end of the text, and then it repeats.
        period, length = len(sequence) - self._end, self._length
        for step in range(len(sequence) if length else 0):
            matched = min(length + step, LONGEST_MATCH)
            token = int(sequence[self._end + step % period])
            yield Guess(token, ("lookup", matched), matched / (matched + 3))

    def _search(self) -> None:
        """Finds the longest match, and of those the latest."""
        text, self._length = self._text, 0
        end = len(text) - ID_BYTES
        for length in range(1, LONGEST_MATCH + 1):
            ending = text[-ID_BYTES * length :]
            while (start := text.rfind(ending, 0, end)) > 0 and start % ID_BYTES:
                end = start + len(ending) - 1  # Those bytes straddle two ids.
            if start < 0:
                return
            end = start + len(ending)
            self._end, self._length = end // ID_BYTES, length


class DraftModel:
    """The likeliest tokens of a smaller model, which keeps a stream of its own."""

    def __init__(self, generation: Generation, draft: "Model") -> None:
        self._generation, self._draft, self._stream = generation, draft, draft.stream()
        self.seconds = 0.0
        """What one guess takes to make."""

    def guesses(self) -> Iterator[Guess]:
        draft, stream, sequence = self._draft, self._stream, self._generation.sequence
        if len(sequence) > draft.context or sequence.max() >= draft.vocabulary:
            return
        unread = sequence[stream.rewind_to(sequence[:-1]) :].tolist()
        while stream.position + len(unread) <= draft.context:
            start = time.perf_counter()
            logits = stream(unread, last=True)
            token = draft.engine.sample(logits, Sampling(), 0)
            chance = math.exp(draft.engine.log_probabilities(logits, token, 0)[0] * Q24)
            if len(unread) <= 2:  # It rises slowly, so that one late pass does not end guessing.
                seconds = time.perf_counter() - start
                self.seconds = min(seconds, 1.05 * self.seconds or seconds)
            if token >= self._generation.model.vocabulary:
                return
            yield Guess(token, ("draft", int(chance * CONFIDENCE_STEPS)), 0.25 + 0.7 * chance)
            unread = [token]


def check_draft(model: "Model", draft: "Model") -> None:
    """Vocabularies may differ in the rows that only pad them."""
    for role, each in ("model", model), ("draft", draft):
        if not each.goes_back_freely:
            raise HdccError(
                f"the {role} has a recurrent state or meshes, so a draft would only slow it down"
            )
    if model.file.tokens.token_bytes == draft.file.tokens.token_bytes:
        return
    pairs = zip_longest(model.text.token_bytes, draft.text.token_bytes, fillvalue=b"")
    for token, (own, other) in enumerate(pairs):
        if own != other:
            raise HdccError(
                f"a draft must have the model's tokens, but token {token} is {own!r} in the model "
                f"and {other!r} in the draft"
            )
