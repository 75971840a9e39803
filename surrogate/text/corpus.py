"""Text as articles: their hashes, their sections, and keeping sets of them apart."""

import hashlib
import re
import unicodedata
import zlib
from bisect import bisect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

from ...runtime.errors import HdccError

Message = dict[str, Any]
"""A "role" and a "content", as chat templates take them."""

SHORTEST_SECTION = 1000
SHORT_HASH = 10
"""A mesh records only so many digits of each article's hash, since they count in its size."""
_SENTENCE_END = re.compile(r"[.!?\u061f\u0964](?= )|[\u3002\uff01\uff1f]")
_SPACE, _LONG_SPACE = re.compile(" "), re.compile(r"\s{2,}")
_UNSPACED = re.compile(f"[^ ]{{{SHORTEST_SECTION},}}")
_UNSPACED_STEP = 25


@dataclass(frozen=True)
class Article:
    title: str
    text: str
    section: tuple[str, int] | None = None
    """For a section of a long text: the hash of the whole, and its place there."""
    messages: tuple[Message, ...] = field(default=(), hash=False)
    """A chat's messages. Its `text` is then their contents, one after another."""

    @classmethod
    def of_chat(cls, messages: Iterable[Message]) -> Self:
        whole = tuple(messages)
        return cls("", "\n\n".join(m["content"] for m in whole if m["content"]), None, whole)

    @cached_property
    def sha256(self) -> str:
        """A hash that is the same for the same words, however they were spaced or stored."""
        return hashlib.sha256(_words(unicodedata.normalize("NFC", self.text)).encode()).hexdigest()

    def is_among(self, hashes: Collection[str]) -> bool:
        """Whether `hashes` has this article, a section of it, or the text it is a section of."""
        if not hashes:
            return False
        kin = [self.section[0]] if self.section else []
        if not kin and len(self.text) >= 2 * SHORTEST_SECTION:
            kin = [part.sha256 for part in sections_of(self)]
        return any(sha in hashes or sha[:SHORT_HASH] in hashes for sha in (self.sha256, *kin))


@dataclass(frozen=True)
class Corpus:
    """The distinct articles of one path."""

    articles: list[Article]
    left_out: dict[str, int] = field(default_factory=dict)
    """What the path holds besides, counted under names such as "empty records"."""

    def describe(self) -> dict[str, Any]:
        """For a report: it holds no path, and none of the text."""
        return {
            "sha256": corpus_digest(self.articles),
            "articles": len(self.articles),
            "chats": sum(bool(article.messages) for article in self.articles),
            "unread": self.left_out,
        }


def leave_out(articles: Iterable[Article], hashes: Collection[str]) -> list[Article]:
    return [article for article in articles if not article.is_among(hashes)]


def corpus_digest(articles: Iterable[Article]) -> str:
    return hashlib.sha256("".join(sorted(a.sha256 for a in articles)).encode()).hexdigest()


def shuffled(articles: Iterable[Article], seed: int) -> list[Article]:
    """A seeded order that ignores the order given, and keeps a file's sections in sequence."""

    def place(article: Article) -> tuple[bytes, int]:
        whole, index = article.section or (article.sha256, 0)
        return hashlib.sha256(f"{seed} {whole}".encode()).digest(), index

    return sorted(articles, key=place)


def split_articles(
    articles: Sequence[Article],
    shares: Sequence[float],
    seed: int = 0,
    usable: Callable[[Article], bool] = lambda article: True,
) -> list[list[Article]]:
    """Disjoint sets: the rest, and then one for each of `shares`. Each has a usable article."""

    def cut(rest: list[Article], least: int) -> list[list[Article]]:
        parts = []
        for count in [max(least, round(share * len(rest))) for share in shares]:
            kept = max(0, len(rest) - count)
            parts.append(rest[kept:])
            rest = rest[:kept]
        return [rest, *parts]

    ordered = shuffled(articles, seed)
    sets = cut(ordered, 1)
    if all(any(map(usable, each)) for each in sets):
        return sets
    long = [article for article in ordered if usable(article)]
    if all(sets := cut(long, 1)):
        hashes = {article.sha256 for article in long}
        short = cut([article for article in ordered if article.sha256 not in hashes], 0)
        return [one + other for one, other in zip(sets, short, strict=True)]
    apart = f"too few to keep {len(sets)} sets apart"
    if len(long) < len(ordered):
        raise HdccError(
            f"of the text's {len(ordered):,} article(s), {len(long)} can fill a passage, {apart}: "
            "lower --tokens, or give longer text"
        )
    raise HdccError(
        f"the text has {len(ordered)} article(s), {apart}: give more text. All records with one "
        f"title are one article, and so is a file of under {2 * SHORTEST_SECTION:,} characters"
    )


def sections_of(whole: Article) -> Iterator[Article]:
    """The cuts depend on the words alone, so a file that is wrapped anew keeps its hashes.

    They fall before a space, as tokenizers' cuts do, so adjacent sections' tokens join up.
    """
    places, shifts = [0], [0]  # from each place in the words on, the text is so much further ahead
    for run in _LONG_SPACE.finditer(whole.text):
        places.append(run.start() - shifts[-1] + 1)
        shifts.append(shifts[-1] + len(run[0]) - 1)
    cuts = [0, *(cut + shifts[bisect(places, cut) - 1] for cut in _cuts(_words(whole.text)))]
    for index, (start, stop) in enumerate(pairwise([*cuts, None])):
        yield Article(f"{whole.title} ({index + 1})", whole.text[start:stop], (whole.sha256, index))


def _cuts(words: str) -> Iterator[int]:
    """Cuts at each break whose hash is the least nearby, so that an edit moves no distant cut."""
    ends = list(_breaks(words))
    ranks = [(zlib.crc32(words[max(end - 24, 0) : end].encode()), end) for end in ends]
    index = bisect(ends, SHORTEST_SECTION - 1)
    while index < len(ends) and (end := ends[index]) <= len(words) - SHORTEST_SECTION:
        start, stop = (bisect(ends, end + side * SHORTEST_SECTION) for side in (-1, 1))
        ahead = min(ranks[index:stop])[1]
        if ahead == end and min(ranks[start : index + 1])[1] == end:
            yield end
        index = max(index + 1, bisect(ends, ahead) - 1)


def _breaks(words: str) -> Iterator[int]:
    """Sentence ends. Where sentences are too long to serve, as in code, each word's end; and
    where words are, as in Chinese with no stops, places within them.
    """
    ends = [end.end() for end in _SENTENCE_END.finditer(words)]
    for start, stop in pairwise([0, *ends, len(words)]):
        if stop - start > SHORTEST_SECTION:
            places = [space.start() for space in _SPACE.finditer(words, start + 1, stop)]
            for run in _UNSPACED.finditer(words, start, stop):
                places += range(run.start() + _UNSPACED_STEP, run.end(), _UNSPACED_STEP)
            yield from sorted(places)
        yield stop


def _words(text: str) -> str:
    return " ".join(text.split())
