"""A reply as it grows: the scheduler's steps become parts, and events that each API writes."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...runtime import Model
from ...runtime.generation import Generation, Request, Step
from ...runtime.generation.tools import CallStart, Content, Event, Reasoning, ReplyParser
from .errors import Json

Kind = Literal["text", "reasoning", "call"]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass
class Part:
    """A run of text or of reasoning, or one tool call, whose text is its arguments."""

    kind: Kind
    index: int
    name: str = ""
    key: str = field(default_factory=lambda: new_id(""))
    """Each API makes the part's ids from this."""
    pieces: list[str] = field(default_factory=list)
    scored: list[Step] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(NamedTuple):
    """A part opens, grows any number of times, and closes before the next one opens."""

    action: Literal["open", "grow", "close"]
    part: Part
    text: str = ""
    scored: tuple[Step, ...] = ()


class Update(NamedTuple):
    """What a choice gained from some steps."""

    changes: list[Change]
    scored: list[Step]
    """The steps that have a log-probability."""


class Choice:
    def __init__(self, index: int, request: Request, parser: ReplyParser | None) -> None:
        self.index, self.request, self._parser = index, request, parser
        self.generation: Generation
        self.parts: list[Part] = []
        self.scored: list[Step] = []
        self._unplaced: list[Step] = []
        """Scored steps whose text is held back, and so is not in a part yet."""
        self.tokens = self.reasoning_tokens = 0
        self.finish: str | None = None

    def take(self, steps: Iterable[Step]) -> Update:
        update = Update([], [])
        for step in steps:
            if step.logprob is not None:
                update.scored.append(step)
                self._unplaced.append(step)
            for event in self._parse(step):
                self._add(event, update.changes)
            if step.token is not None:
                self.tokens += 1
                self.reasoning_tokens += bool(self.parts) and self.parts[-1].kind == "reasoning"
            if step.finish is not None:
                self._end(step.finish, update.changes)
        self.scored += update.scored
        return update

    def _parse(self, step: Step) -> list[Event]:
        if self._parser is None:
            return [Content(step.text)]
        events = self._parser.push(step.text)
        return events if step.finish is None else [*events, *self._parser.finish()]

    def _add(self, event: Event, changes: list[Change]) -> None:
        if isinstance(event, CallStart):
            self._open("call", changes, event.name)
            return
        if not event.text:
            return
        if isinstance(event, Content | Reasoning):
            kind: Kind = "text" if isinstance(event, Content) else "reasoning"
            if not self.parts or self.parts[-1].kind != kind:
                self._open(kind, changes)
        part, text, scored = self.parts[-1], event.text, tuple(self._unplaced)
        self._unplaced.clear()
        part.pieces.append(text)
        part.scored += scored
        if changes and changes[-1].action == "grow":
            earlier = changes.pop()
            text, scored = earlier.text + text, earlier.scored + scored
        changes.append(Change("grow", part, text, scored))

    def _open(self, kind: Kind, changes: list[Change], name: str = "") -> None:
        if self.parts:
            changes.append(Change("close", self.parts[-1]))
        self.parts.append(Part(kind, len(self.parts), name))
        changes.append(Change("open", self.parts[-1]))

    def _end(self, finish: str, changes: list[Change]) -> None:
        if not self.parts:
            self._open("text", changes)
        changes.append(Change("close", self.parts[-1]))
        called = finish == "stop" and self.calls and self.generation.stop_string is None
        self.finish = "tool_calls" if called else finish

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    def text_of(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)


class Usage(NamedTuple):
    prompt: int
    cached: int
    written: int
    reasoning: int


class Reply:
    """All the choices that answer one HTTP request."""

    def __init__(self, model: Model, name: str, choices: list[Choice], n: int, receipt: bool):
        self.model, self.name, self.choices = model, name, choices
        self.created = int(time.time())
        self._n, self._receipt = n, receipt

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many samples it has."""
        firsts = self.choices[:: self._n]
        return Usage(
            prompt=sum(len(choice.request.prompt) for choice in firsts),
            cached=sum(choice.generation.cached_tokens for choice in firsts),
            written=sum(choice.tokens for choice in self.choices),
            reasoning=sum(choice.reasoning_tokens for choice in self.choices),
        )

    def receipt_field(self, choice: Choice) -> Json:
        """Empty unless a receipt was asked for, and the choice has ended."""
        return {"receipt": choice.generation.receipt()} if self._receipt and choice.finish else {}
