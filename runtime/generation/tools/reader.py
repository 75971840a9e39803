"""Reads a text that is still being written.

Each method is a generator, which yields when it needs text that has not come yet. So a parser built
on them reads like one for a whole text, and cannot depend on how the text was cut into pieces.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
Waits = Generator[None, None, T]
OUTSIDE_STRINGS = frozenset("{}[],:+-.0123456789eE \t\r\n" + "true" + "false" + "null")
"""The characters that JSON can have outside its strings."""


class Reader:
    def __init__(self) -> None:
        self.characters: list[str] = []
        self.position = 0
        self.ended = False

    def since(self, start: int) -> str:
        return "".join(self.characters[start : self.position])

    def peek(self, ahead: int = 0) -> Waits[str]:
        """A character that has not been taken, or "" past the end of the text."""
        while self.position + ahead >= len(self.characters):
            if self.ended:
                return ""
            yield
        return self.characters[self.position + ahead]

    def sees(self, text: str) -> Waits[bool]:
        for ahead, character in enumerate(text):
            if (yield from self.peek(ahead)) != character:
                return False
        return True

    def sees_any(self, texts: Iterable[str]) -> Waits[bool]:
        for text in texts:
            if (yield from self.sees(text)):
                return True
        return False

    def take(self, text: str) -> Waits[bool]:
        if found := (yield from self.sees(text)):
            self.position += len(text)
        return found

    def take_while(self, belongs: Callable[[str], object]) -> Waits[str]:
        start = self.position
        while (character := (yield from self.peek())) and belongs(character):
            self.position += 1
        return self.since(start)

    def take_until(self, ends: Sequence[str], seen: Callable[[str], object] = len) -> Waits[str]:
        """All that comes before any of `ends`. `seen` is called with each character."""
        start = self.position
        while not (yield from self.sees_any(ends)) and (character := (yield from self.peek())):
            self.position += 1
            seen(character)
        return self.since(start)

    def take_space(self) -> Waits[str]:
        return self.take_while(str.isspace)

    def take_object(self, seen: Callable[[str], object] = len) -> Waits[str]:
        """As much as could be one JSON object. `seen` is called with each character."""
        start, depth, in_string, escaped = self.position, 0, False, False
        if not (yield from self.sees("{")):
            return ""
        while character := (yield from self.peek()):
            if escaped:
                escaped = False
            elif character == '"':
                in_string = not in_string
            elif in_string:
                escaped = character == "\\"
            elif character in OUTSIDE_STRINGS:
                depth += (character == "{") - (character == "}")
            else:
                break
            self.position += 1
            seen(character)
            if depth == 0:
                break
        return self.since(start)
