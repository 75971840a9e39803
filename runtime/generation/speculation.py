"""Speculative decoding: how many guesses are worth checking in a pass.

Decoding waits for the weights, so a pass of n tokens takes about 1 + n * `token_cost` of the time
that fetching them does. A guess is checked if its chance of being used is more than the tokens that
its time would otherwise give. So guessing fades out under load, and on text where it fails.
"""

import statistics
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

from .drafts import DraftModel, Forced, Guess, Lookup, Source
from .generation import Generation

MOST_GUESSES = 15
"""Of one reply in one pass."""
MOST_GUESSES_IN_ALL = 32
USUAL_TOKEN_COST, TOKEN_COSTS = 0.08, (0.02, 0.6)
"""What is assumed before any pass is timed, and the range that a measurement is held to."""
MARGIN = 1.3
"""A guess must be worth so many times its cost, since both are estimates."""
PRIOR_WEIGHT = 3
"""A prior counts as so many guesses."""
FADING = 0.97
"""With each new guess, those in the record count for so much of what they did."""
RETRY_TOKENS = 32
SURE_ENOUGH = 0.6
"""The draft model is not run where a guess that costs nothing has this chance."""
ANY_DRAFT = Guess(0, "draft", 0.7)
"""Stands for a guess of the draft model that has yet to be made."""


class PassCost:
    """What a pass of one model costs on this machine, from the passes that it runs anyway."""

    def __init__(self) -> None:
        self.token_cost = USUAL_TOKEN_COST
        self.fixed_seconds = 0.0
        self._estimates = deque([USUAL_TOKEN_COST] * 3, maxlen=31)
        self._last = 0, 0.0

    def record(self, tokens: int, seconds: float) -> None:
        """Two passes in a row have about the same context and load, and so can be compared."""
        (other_tokens, other_seconds), self._last = self._last, (tokens, seconds)
        if other_tokens and max(tokens, other_tokens) >= 1.5 * min(tokens, other_tokens):
            each = (seconds - other_seconds) / (tokens - other_tokens)
            fixed, (least, most) = seconds - tokens * each, TOKEN_COSTS
            self._estimates.append(min(max(each / fixed, least), most) if fixed > 0 else most)
            self.token_cost = statistics.median(self._estimates)
        self.fixed_seconds = seconds / (1 + tokens * self.token_cost)


class Outlook:
    """The tokens that a pass is expected to give, and its time, where fetching the weights is 1."""

    def __init__(self, replies: int, cost: PassCost) -> None:
        self.tokens, self.time = float(replies), 1 + replies * cost.token_cost

    def pays(self, tokens: float, time: float) -> bool:
        return tokens * self.time > MARGIN * time * self.tokens


class Guesser:
    """One reply's sources, and the record of their guesses."""

    def __init__(self, generation: Generation) -> None:
        self._generation, draft = generation, generation.model.draft
        self._free: list[Source] = [Lookup(generation)]
        if generation.request.grammar:
            self._free.insert(0, Forced(generation))
        self._draft = DraftModel(generation, draft) if draft else None
        self._record: dict[Hashable, tuple[float, float]] = {}
        """For each kind, how many held, and of how many."""
        self._made: list[Guess] = []
        self._made_at, self._drafted = 0, False

    @property
    def room(self) -> int:
        """How many guesses the reply's limit leaves a use for."""
        return self._generation.request.max_tokens - len(self._generation.tokens) - 1

    def chance(self, guess: Guess) -> float:
        held, made = self._record.get(guess.kind, (0, 0))
        return (held + PRIOR_WEIGHT * guess.prior) / (made + PRIOR_WEIGHT)

    def _learn(self) -> None:
        """The reply shows whether a guess held, even one that was not worth checking."""
        tokens = self._generation.tokens
        for guess, token in zip(self._made, tokens[self._made_at :], strict=False):
            for kind in guess.kind, *[ANY_DRAFT.kind] * self._drafted:
                held, made = self._record.get(kind, (0, 0))
                self._record[kind] = FADING * held + (guess.token == token), FADING * made + 1
            if guess.token != token:
                break
        self._made, self._made_at = [], len(tokens)

    def _free_guesses(self) -> tuple[Iterator[Guess], float]:
        """Those of the first source that has any, and the chance of the first of them."""
        for source in self._free:
            if first := next(guesses := source.guesses(), None):
                return chain([first], guesses), self.chance(first)
        return iter(()), 0.0

    def guesses(self, most: int, cost: PassCost, outlook: Outlook) -> list[int]:
        """Those that raise the tokens a second that `outlook` expects. They are added to it."""
        self._learn()
        (guesses, chance), making, usual = self._free_guesses(), 0.0, self.chance(ANY_DRAFT)
        self._drafted = False
        if self._draft and chance < SURE_ENOUGH:
            draft_cost = self._draft.seconds / cost.fixed_seconds
            # A draft that has been failing is tried again now and then.
            hoped = usual if len(self._generation.tokens) % RETRY_TOKENS else 1.0
            if outlook.pays(hoped, draft_cost + cost.token_cost):
                guesses, making, self._drafted = self._draft.guesses(), draft_cost, True
        chosen, reached = list[int](), 1.0
        for guess in guesses:
            self._made.append(guess)
            outlook.time += making
            reached *= self.chance(guess)
            if not outlook.pays(reached, cost.token_cost):
                break
            chosen.append(guess.token)
            outlook.tokens += reached
            outlook.time += cost.token_cost
            if len(chosen) == most:
                break
            if self._drafted and not outlook.pays(reached * usual, making + cost.token_cost):
                break
        return chosen


def choose_guesses(guessers: Sequence[Guesser], replies: int, cost: PassCost) -> list[list[int]]:
    """For each guesser, in a pass that advances so many replies."""
    outlook, room, chosen = Outlook(replies, cost), MOST_GUESSES_IN_ALL, []
    for guesser in guessers:
        most = min(MOST_GUESSES, room, guesser.room)
        chosen.append(guesser.guesses(most, cost, outlook) if most > 0 else [])
        room -= len(chosen[-1])
    return chosen
