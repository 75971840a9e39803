"""Splits a reply, as it is written, into reasoning, content and tool calls.

A call is given out once it is whole and names a tool that was offered. Until then it may turn out
to be malformed or cut short, and its text is then given as content. Where a grammar rules out a
malformed call, arguments in JSON are given out as they come.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from .definitions import NAME
from .formats import Maybe, Parts, ReasoningFormat, Slot
from .notations import read_fields, read_keywords
from .parameters import read_parameters
from .reader import Reader, Waits
from .reply import ReplyShape


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str


Event = Content | Reasoning | CallStart | CallArguments

BODY, BODY_ENDS = "<|message|>", ("<|end|>", "<|call|>")
HEADER_STARTS = "<|start|>", "<|channel|>", " to="
RECIPIENT = re.compile(rf"to=functions\.({NAME.pattern})")


class ReplyParser:
    def __init__(self, shape: ReplyShape) -> None:
        self._shape, self._format, self._reader = shape, shape.calls, Reader()
        self._constrained = shape.is_constrained
        self._openers = shape.calls.openers if shape.tools else []
        self._markers = [opener for opener in self._openers if opener != "{"]
        self._events: list[Event] = []
        self._calls = 0
        self._name = ""
        self._reading = self._read_messages() if shape.calls.answer else self._read_reply()

    def push(self, text: str) -> list[Event]:
        """What is settled by the next piece of the reply, in which special tokens are spelled."""
        self._reader.characters += text
        next(self._reading, None)
        events, self._events = self._events, []
        return _joined(events) if len(events) > 1 else events

    def finish(self) -> list[Event]:
        self._reader.ended = True
        return self.push("")

    def _read_reply(self) -> Waits[None]:
        reader, reasoning = self._reader, self._shape.reasoning
        if reasoning is not None:
            # Under a grammar for the answer, whitespace at the start belongs to the answer.
            if self._shape.answer is None:
                yield from reader.take_space()
            if (yield from reader.take(reasoning.begin)) or self._shape.reasoning_is_open:
                yield from self._read_reasoning(reasoning)
            else:
                reader.position = 0
        yield from self._read_content()

    def _read_messages(self) -> Waits[None]:
        """gpt-oss's reply, in which each message's header says what it is."""
        reader, tools = self._reader, self._shape.tools
        while (yield from reader.peek()):
            header = ""
            if (yield from reader.sees_any(HEADER_STARTS)):
                header = yield from reader.take_until([BODY, BODY_ENDS[0]])
                yield from reader.take(BODY)
            start, recipient = reader.position, RECIPIENT.search(header)
            if recipient and recipient[1] in tools:
                self._name = recipient[1]
                if not (yield from self._read_parts((Slot.ARGUMENTS,))):
                    self._add_content(reader.since(start))
            if not recipient and header.rpartition("<|channel|>")[2].startswith("analysis"):
                yield from reader.take_until(BODY_ENDS[:1], self._add_reasoning)
            else:
                ends = BODY_ENDS if recipient else BODY_ENDS[:1]
                yield from reader.take_until(
                    ends if self._shape.answer is None else (), self._add_content
                )
            for end in BODY_ENDS:
                yield from reader.take(end)

    def _add_reasoning(self, text: str) -> None:
        self._events.append(Reasoning(text))

    def _read_reasoning(self, reasoning: ReasoningFormat) -> Waits[None]:
        reader = self._reader
        yield from reader.take(reasoning.label)
        ends = [reasoning.end]
        if self._format.ends_reasoning and not self._constrained:
            ends += self._markers[:1]
        yield from reader.take_space()
        while True:
            space = yield from reader.take_space()
            if (yield from reader.sees_any(ends)) or not (character := (yield from reader.peek())):
                break
            reader.position += 1
            self._add_reasoning(space + character)
        yield from reader.take(reasoning.end)
        yield from reader.take_while(lambda character: character == "\n")

    def _read_content(self) -> Waits[None]:
        reader = self._reader
        openers, text = self._openers, ""
        while True:
            # Whitespace waits until it is known whether a call follows it.
            start = reader.position
            space = (yield from reader.take_space()) if openers else ""
            if not (yield from reader.peek()):
                self._add_content("" if self._calls else space)
                return
            if (yield from reader.sees_any(openers)):
                if text and not self._format.padded:
                    self._add_content(space)
                    start = reader.position
                start = yield from self._read_calls(start)
            elif openers:
                reader.position += 1
            else:
                reader.position = len(reader.characters)
            if text := reader.since(start):
                self._add_content(text)
                openers = self._markers if self._shape.answer is None else []

    def _add_content(self, text: str) -> None:
        if text:
            self._events.append(Content(text))

    def _read_calls(self, start: int) -> Waits[int]:
        """Returns where the text begins that was read and is no call: `start`, if none was one."""
        reader, form = self._reader, self._format
        call = form.spelled_call if self._constrained else form.call
        found = yield from self._read_parts(form.begin)
        while found:
            calls = self._calls
            yield from self._read_parts(call)
            if self._calls == calls:
                break
            # The call stands once its arguments are whole, even if its closing markers are missing.
            start = reader.position
            yield from self._read_parts(form.end)
            if reader.position > start or not form.begin:
                return reader.position
            yield from self._read_parts(form.between)
        # A reply that stops right after the opening marker has no text to give back.
        if reader.since(start).strip() in self._markers:
            yield from reader.take_space()
            if not (yield from reader.peek()):
                return reader.position
        return start

    def _read_parts(self, parts: Parts) -> Waits[bool]:
        """Reads as many of `parts` as are there, and says whether that was all."""
        reader = self._reader
        for part in parts:
            if isinstance(part, Maybe):
                yield from self._read_parts(part.parts)
            elif isinstance(part, Slot):
                yield from reader.take_space()
                if not (yield from self._read_slot(part)):
                    return False
            elif not part.isspace():
                start = reader.position
                yield from reader.take_space()
                if not (yield from reader.take(part)):
                    reader.position = start
                    return False
        return True

    def _read_slot(self, slot: Slot) -> Waits[bool]:
        reader, tools = self._reader, self._shape.tools
        if slot is Slot.ID:
            return bool((yield from reader.take_while(str.isalnum)))
        if slot is Slot.NAME:
            self._name = yield from reader.take_while(NAME.fullmatch)
            return self._name in tools
        if slot is Slot.PARAMETERS:
            schema = tools[self._name].parameters
            arguments = yield from read_parameters(reader, schema, self._constrained)
            return self._add_call(self._name, arguments)
        if slot is Slot.FIELDS:
            return self._add_call(self._name, _object_of((yield from read_fields(reader))))
        if slot is Slot.KEYWORDS:
            return self._add_call(self._name, (yield from read_keywords(reader)))
        if slot is Slot.ARGUMENTS and self._constrained:
            return (yield from self._stream_arguments())
        found = _object_of((yield from reader.take_object()))
        if slot is Slot.ARGUMENTS or found is None:
            return self._add_call(self._name, found)
        given = found.get("arguments", found.get("parameters", {}))
        return self._add_call(found.get("name"), _object_of(given))

    def _stream_arguments(self) -> Waits[bool]:
        if not (yield from self._reader.sees("{")):
            return False
        index = self._start_call(self._name)
        yield from self._reader.take_object(
            lambda text: self._events.append(CallArguments(index, text))
        )
        return True

    def _add_call(self, name: Any, arguments: Mapping[str, Any] | None) -> bool:
        if arguments is None or not isinstance(name, str) or name not in self._shape.tools:
            return False
        try:
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, TypeError, RecursionError):
            return False
        # Half of a surrogate pair is not Unicode, so it goes back to being a JSON escape.
        text = text.encode(errors="backslashreplace").decode()
        self._events.append(CallArguments(self._start_call(name), text))
        return True

    def _start_call(self, name: str) -> int:
        self._events.append(CallStart(self._calls, name))
        self._calls += 1
        return self._calls - 1


def _object_of(value: Any) -> dict[str, Any] | None:
    """The JSON object that `value` is or spells. A line break in a string is forgiven."""
    try:
        found = json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _joined(events: list[Event]) -> list[Event]:
    """Each run of texts of one kind becomes one event."""
    joined: list[Event] = []
    for _, run in groupby(events, type):
        first, *rest = run
        if isinstance(first, CallStart):
            joined += [first, *rest]
        else:
            texts = [event.text for event in rest if not isinstance(event, CallStart)]
            joined.append(replace(first, text=first.text + "".join(texts)))
    return joined
