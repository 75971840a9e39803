"""What an evaluation declares before it runs."""

from dataclasses import dataclass

from ...runtime.errors import HdccError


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
    threads: int = 1
    continuations: int = 4
    """How many passages are also continued greedily."""
    speed: bool = True

    def __post_init__(self) -> None:
        if not 1 <= self.positions <= self.tokens:
            raise HdccError(f"cannot score {self.positions} positions of {self.tokens} tokens")
        if not 0 <= self.gate_agreement <= 1:
            raise HdccError(f"the gate's agreement is a share from 0 to 1: {self.gate_agreement}")
        if not 0 <= self.gate_kl < float("inf"):
            raise HdccError(f"the gate's KL is a finite number from 0 up: {self.gate_kl}")

    @property
    def positions(self) -> int:
        return self.tokens // 2 if self.scored is None else self.scored
