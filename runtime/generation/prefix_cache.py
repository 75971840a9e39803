"""The streams of finished replies, kept so that a later prompt need not be read from its start."""

from collections.abc import Iterable
from typing import NamedTuple

from ..feeds import Tokens
from ..model_stream import ModelStream, common_prefix

MAX_STREAMS = 128
"""Each new prompt is compared with all of them."""


class Prefix(NamedTuple):
    stream: ModelStream
    tokens: Tokens


class PrefixCache:
    def __init__(self) -> None:
        self._kept: dict[ModelStream, Tokens] = {}
        """The least recently used comes first."""

    @property
    def streams(self) -> list[ModelStream]:
        return list(self._kept)

    def add(self, stream: ModelStream, tokens: Tokens) -> None:
        """It takes the place of any stream whose tokens it starts with."""
        self._kept = {
            other: own
            for other, own in self._kept.items()
            if len(own) > len(tokens)
            or own[-1] != tokens[len(own) - 1]
            or common_prefix(own, tokens) < len(own)
        }
        self._kept[stream] = tokens
        if len(self._kept) > MAX_STREAMS:
            self.evict()

    def evict(self) -> bool:
        """Drops the least recently used stream. Returns whether there was one."""
        if not self._kept:
            return False
        del self._kept[next(iter(self._kept))]
        return True

    def longest(self, tokens: Tokens, running: Iterable[Prefix]) -> tuple[ModelStream | None, int]:
        """The stream that starts with the most of `tokens`, kept or running, and with how many.

        Of equals it takes the latest, which is the likeliest to have a snapshot there.
        """
        best, most = None, 0
        for stream, own in [*self._kept.items(), *running]:
            if (shared := common_prefix(own, tokens)) >= max(most, 1):
                best, most = stream, shared
        if best in self._kept:
            self._kept[best] = self._kept.pop(best)
        return best, most
