"""What an evaluation declares before it runs."""

from dataclasses import dataclass
from typing import Any, Self

from ...compiler.prompts import SCORING
from ...runtime.errors import HdccError

REQUESTS = SCORING["chat"]
"""What a chat model is asked. No fit and no calibration uses these."""
QUICK = {"passages": 32, "long_tokens": 1024, "replies": 4, "reply_tokens": 160}
"""The amounts of a quick evaluation, which takes about half the time."""
LEAST = {
    "passages": 1,
    "tokens": 2,
    "seed": 0,
    "threads": 1,
    "continuations": 0,
    "long_tokens": 0,
    "replies": 0,
    "reply_tokens": 1,
    "train_tokens": 1,
}


@dataclass(frozen=True)
class Protocol:
    passages: int = 64
    tokens: int = 64
    scored: int | None = None
    """The last so many positions of each passage. None is the second half."""
    seed: int = 0
    gate_kl: float = 0.05
    gate_agreement: float = 0.95
    allow_seen: bool = False
    """Score excluded and fitted-on articles too, and label the result as not held out."""
    engine: str = "fast"
    threads: int | None = None
    """By default, meshes run on one thread and a whole model on every core."""
    continuations: int = 4
    """How many passages are also continued greedily."""
    speed: bool = True
    slices: bool = True
    """Also score the first positions, a long passage, and each kind of text apart."""
    long_tokens: int = 2048
    """The length of the long passage, or the model's context if that is less. 0 leaves it out."""
    replies: int = 8
    """How many requests a chat model answers, before and after."""
    reply_tokens: int = 256
    """A reply that has not ended after so many tokens is cut off, and counted as not ending."""
    quote_text: bool = False
    """Let the report hold the given text, as words and as tokens, and the names of its files."""
    controls: bool = True
    """Also score a whole model with the skip, mean and linear controls in its meshes' places."""
    train_tokens: int | None = None
    """How much text those controls are fitted on. By default, as much as a scan's fits."""

    @classmethod
    def of(cls, quick: bool, **settings: Any) -> Self:
        """A protocol from a command's options. Those that are None take their defaults."""
        given = {name: value for name, value in settings.items() if value is not None}
        return cls(**(QUICK | given if quick else given))

    def __post_init__(self) -> None:
        for name, least in LEAST.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise HdccError(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
        if self.replies > len(REQUESTS):
            raise HdccError(f"--replies must be at most {len(REQUESTS)}, not {self.replies}")
        if not 1 <= self.positions <= self.tokens:
            raise HdccError(f"cannot score {self.positions} positions of {self.tokens} tokens")
        if not 0 <= self.gate_agreement <= 1:
            raise HdccError(f"--gate-agreement is a share from 0 to 1, not {self.gate_agreement}")
        if not 0 <= self.gate_kl < float("inf"):
            raise HdccError(f"--gate-kl is a finite number from 0 up, not {self.gate_kl}")
        if self.engine not in ("fast", "literal"):
            raise HdccError(f"there is no engine {self.engine!r}: choose fast or literal")

    @property
    def positions(self) -> int:
        return self.tokens // 2 if self.scored is None else self.scored
