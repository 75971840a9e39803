"""How long the training passages are, and making them from articles or from written text.

A mesh fails at positions that it has never seen. So some passages are long, and for a model that
learned a vector for each position, they fill its context.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ..hosts import Host
from ..hosts.arrays import Tokens
from ..text.corpus import Article
from ..text.passages import draw_mixed, draw_whole
from ..text.written import Written

MIDDLE, LONG = 256, 1024
MIDDLE_SHARE, LONG_SHARE = 0.5, 0.125
"""These shares of the tokens are in middle and long passages. The rest are in short ones."""
LEARNED_POSITIONS_SHARE = 0.25
"""The long passages' share where the model learned its positions. The middle ones give it up."""


@dataclass(frozen=True)
class Drawn:
    parts: list[Tokens]
    """Passages, one array for each length."""
    articles: list[str]
    too_short: int = 0

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


class Lengths:
    def __init__(self, host: Host, short: int) -> None:
        self._host, self.short, context = host, short, host.context or math.inf
        self._learned = bool(host.context) and _learns_positions(host)
        self.middle = int(min(short * math.ceil(MIDDLE / short), context // short * short))
        self.long = int(context if self._learned else min(max(LONG, short), context))

    def counts(self, tokens: int) -> dict[int, int]:
        """How many passages of each length make up so many tokens."""
        share = LEARNED_POSITIONS_SHARE if self._learned else LONG_SHARE
        long = max(self.short, min(self.long, tokens // 2)) if self._learned else self.long
        counts = {long: min(max(int(share * tokens / long), self._learned), tokens // long)}
        left = tokens - long * counts[long]
        middle = int(min(left, (MIDDLE_SHARE + LONG_SHARE - share) * tokens) / self.middle)
        short = (left - middle * self.middle) // self.short
        for length, count in ((self.middle, middle), (self.short, short)):
            counts[length] = counts.get(length, 0) + count
        return {length: count for length, count in counts.items() if count} or {self.short: 1}

    def tokens_lacking(self, drawn: Drawn) -> int:
        """How much more text it takes to reach every learned position."""
        reached = any(part.shape[1] == self.long for part in drawn.parts)
        return 2 * self.long if self._learned and not reached else 0

    def from_written(self, written: Written, tokens: int) -> list[Tokens]:
        """`written` has passages of the middle length. Some are joined, and some cut, but no chat
        is cut, since a chat must keep its start.
        """
        counts, rows = self.counts(tokens), written.tokens.tolist()
        start_tokens, body = self._host.start_tokens, self.short - len(self._host.start_tokens)
        short: list[list[int]] = []
        kept: list[list[int]] = []
        wanted = sum(n * length for length, n in counts.items() if length < self.middle)
        wanted //= self.short
        for row, kind in zip(rows[::-1], written.kinds[::-1], strict=True):
            if kind == "chat" or len(short) >= wanted:
                kept.append(row)
            else:
                starts = range(len(start_tokens), len(row) - body + 1, body)
                short += [start_tokens + row[start : start + body] for start in starts]
        waiting, longest = iter(kept), max(counts)
        long = self._joined(waiting, longest, counts[longest]) if longest > self.middle else []
        return _arrays(short[:wanted], list(waiting), long)

    def from_articles(self, articles: Sequence[Article], tokens: int, seed: int) -> Drawn:
        """Draws up to so many tokens, from chats and other articles in proportion to their text."""
        chats = [a for a in articles if a.messages] if self._host.template else []
        others = [a for a in articles if not (chats and a.messages)]
        share = sum(len(a.text) for a in chats) / sum(len(a.text) for a in articles)
        packed = self._chats(chats, round(share * tokens), seed)
        if not packed.parts:
            return self._prose(articles, tokens, seed)
        if not any(len(self._host.encode(a.text)) >= self.short for a in others):
            return Drawn(packed.parts, packed.articles, packed.too_short + len(others))
        prose = self._prose(others, round((1 - share) * tokens), seed)
        too_short = packed.too_short + prose.too_short
        return Drawn(packed.parts + prose.parts, packed.articles + prose.articles, too_short)

    def _prose(self, articles: Sequence[Article], tokens: int, seed: int) -> Drawn:
        counts = {self.short: 1} | self.counts(tokens)
        drawn = draw_mixed(self._host, articles, self._exactly(counts, tokens), seed)
        if (size := sum(part.tokens.size for part in drawn)) <= tokens - self.middle:
            counts = self.counts(size)  # a small text is shared among the lengths too
            drawn = draw_mixed(self._host, articles, self._exactly(counts, tokens), seed)
        parts, longest = [part.tokens for part in drawn][::-1], max(counts)
        if self._learned and parts[-1].shape[1] < longest:  # no article is that long
            waiting = iter(parts[-1].tolist())
            if long := self._joined(waiting, longest, counts[longest]):
                parts[-1:] = _arrays(list(waiting), long)
        return Drawn(parts, drawn[0].articles, drawn[0].too_short)

    def _exactly(self, counts: dict[int, int], tokens: int) -> dict[int, int]:
        """`counts`, with short passages for all of `tokens` that the longer ones leave."""
        longer = {length: count for length, count in counts.items() if length > self.short}
        left = tokens - sum(length * count for length, count in longer.items())
        return longer | {self.short: max(1, left // self.short)}

    def _chats(self, chats: Sequence[Article], tokens: int, seed: int) -> Drawn:
        """One after another, each from its start: cut to the short length, a chat has no reply."""
        if tokens < self.middle:
            return Drawn([], [])
        drawn = draw_whole(self._host, chats, tokens // self.short, self.long, seed)
        rows = {
            group: row
            for part in drawn
            for group, row in zip(part.groups.tolist(), part.tokens.tolist(), strict=True)
        }
        tokens = min(tokens, sum(map(len, rows.values())))
        counts, waiting = self.counts(tokens), (rows[group] for group in range(len(rows)))
        longest = max(counts)
        long = self._joined(waiting, longest, counts[longest]) if longest > self.middle else []
        middle = self._joined(waiting, self.middle, (tokens - longest * len(long)) // self.middle)
        used = len(rows) - len(list(waiting))
        return Drawn(_arrays(middle, long), drawn[0].articles[:used], drawn[0].too_short)

    def _joined(self, texts: Iterator[list[int]], length: int, count: int) -> list[list[int]]:
        """Up to `count` passages. Each starts with a text, and as many follow as fill it."""
        start_tokens = self._host.start_tokens

        def passages() -> Iterator[list[int]]:
            row: list[int] = []
            for text in texts:
                row += (
                    text[len(start_tokens) :]
                    if row and text[: len(start_tokens)] == start_tokens
                    else text
                )
                if len(row) >= length:
                    yield row[:length]
                    row = []

        return list(islice(passages(), count))


def _arrays(*parts: Iterable[list[int]]) -> list[Tokens]:
    return [np.array(rows, np.int64) for rows in parts if rows]


def _learns_positions(host: Host) -> bool:
    """Whether the first block's input for a token depends on where the token stands."""
    embedded = host.numpy(host.start(np.full((1, 2), host.vocabulary // 2)).embedded)
    return not np.array_equal(embedded[0, 0], embedded[0, 1])
