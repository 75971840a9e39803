"""Finding text that a mesh has seen, however files arrange it, without keeping that text.

A *mark* is a hashed shingle: 40 bits of the hash of 48 letters and digits. Case, spacing and
punctuation do not count. A phrase can be marked only if its own first letters say so, as those of
one in eight do, so the same phrases are tried wherever they turn up. A mesh keeps one mark for
each stretch of its text. Marked phrases never overlap, so knowing one gives no hold on the next.
"""

import base64
import hashlib
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ...runtime.errors import HdccError
from .corpus import Article

PHRASE, MARK_BYTES = 48, 5
LEAST_SPACING = 3 * PHRASE
CHOICES = 4
"""Of so many phrases in a stretch, the one that the fewest articles share is marked."""
STOCK = 3
"""A phrase in so many articles is a stock phrase, as of a licence, and shows no overlap."""
TOLERATED = 0.01
"""The share of a text that stray marks may stand for, before it is in doubt."""

_NOT_LETTERS = re.compile(r"[\W_]+")
_MIXERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F], np.uint32)
_LETTERS_AT_ONCE = 1 << 16


class Overlap(NamedTuple):
    fresh: list[Article]
    seen: list[Article]
    doubt: str | None
    """Why `fresh` cannot be called held out, or None if it can."""


@dataclass(frozen=True)
class Seen:
    """What some meshes were fitted or chosen on."""

    articles: frozenset[str] = frozenset()
    marks: frozenset[bytes] = frozenset()
    spacing: int | None = 0
    """The most letters that a mark stands for. None: some of the text has no marks."""

    @classmethod
    def of(cls, articles: Sequence[Article], room: float = math.inf) -> "Seen":
        """Marks that take about `room` bytes in an artifact, but at least one for each article."""
        texts = [_letters(article) for article in articles]
        wanted = math.ceil(sum(map(len, texts)) * MARK_BYTES * 4 / 3 / max(room, 1))
        spacing, stretches = 0, []
        for text in texts:
            count = max(1, len(text) // max(wanted, LEAST_SPACING))
            step = len(text) // count
            spacing = max(spacing, step)
            for start in (number * step for number in range(count)):
                middle = start + max(0, step // 2 - 2 * PHRASE)
                stretches.append(list(islice(_marks(text[middle : start + step]), CHOICES)))
        offered = {mark for choices in stretches for mark in choices}
        sharers = Counter(mark for text in texts for mark in offered.intersection(_marks(text)))
        marks = [min(choices, key=sharers.__getitem__) for choices in stretches if choices]
        hashes = frozenset(article.sha256 for article in articles)
        return cls(hashes, frozenset(marks), spacing if 2 * len(marks) >= len(stretches) else None)

    @classmethod
    def recorded_in(cls, provenance: Mapping[str, Any]) -> "Seen":
        """From a mesh's provenance. One that lists no articles at all may have seen anything."""
        try:
            hashes = frozenset(s for each in provenance.get("articles", {}).values() for s in each)
            if "marks" not in provenance:
                return cls(hashes, spacing=0 if "articles" in provenance and not hashes else None)
            data, spacing = base64.b64decode(provenance["marks"]), provenance["spacing"]
            marks = (data[at : at + MARK_BYTES] for at in range(0, len(data), MARK_BYTES))
            return cls(hashes, frozenset(marks), None if spacing is None else int(spacing))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise HdccError("the mesh's record of the text that it has seen is damaged") from None

    def record(self) -> dict[str, Any]:
        """The keys that `recorded_in` reads, but for "articles"."""
        marks = base64.b64encode(b"".join(sorted(self.marks))).decode()
        return {"marks": marks, "spacing": self.spacing}

    def __or__(self, other: "Seen") -> "Seen":
        spacings = [s for s in (self.spacing, other.spacing) if s is not None]
        spacing = max(spacings) if len(spacings) == 2 else None
        return Seen(self.articles | other.articles, self.marks | other.marks, spacing)

    def check(self, articles: Sequence[Article]) -> Overlap:
        """An article is seen if it is a listed one, or holds a marked phrase."""
        fresh, seen, letters = list[Article](), list[Article](), 0
        stray: set[bytes] = set()
        for article in articles:
            if article.is_among(self.articles):
                seen.append(article)
                continue
            text = _letters(article) if self.marks else ""
            found = self.marks.intersection(_marks(text))
            (seen if found else fresh).append(article)
            stray |= found
            letters += len(text)
        return Overlap(fresh, seen, self._doubt(len(stray), letters))

    def _doubt(self, stray: int, letters: int) -> str | None:
        if self.spacing is None:
            return "a mesh keeps no marks of its text, so that text could be here in another form"
        if stray * self.spacing > TOLERATED * letters:
            return (
                "some fitting text is here in another arrangement: what was found is left out, "
                "but more may remain"
            )
        if self.marks and letters < self.spacing:
            return "the text is so short that it could lie between two marks of the fitting text"
        return None


def apart_from(articles: Sequence[Article], others: Sequence[Article]) -> list[Article]:
    """Those of `articles` that share no text with `others`, stock phrases aside."""
    seen = Seen.of(others)
    kept = [article for article in articles if not article.is_among(seen.articles)]
    found = [seen.marks.intersection(_marks(_letters(article))) for article in kept]
    sharers = Counter(mark for marks in found for mark in marks)
    return [
        article
        for article, marks in zip(kept, found, strict=True)
        if all(sharers[mark] >= STOCK for mark in marks)
    ]


def _letters(article: Article) -> str:
    """Many chats share a system prompt, so it does not count."""
    spoken = "".join(m["content"] for m in article.messages if m["role"] != "system")
    return _NOT_LETTERS.sub("", unicodedata.normalize("NFKC", spoken or article.text).casefold())


def _marks(letters: str) -> Iterator[bytes]:
    """The mark of every phrase that can have one, in order."""
    for start in range(0, len(letters) - PHRASE + 1, _LETTERS_AT_ONCE):
        part = letters[start : start + _LETTERS_AT_ONCE + PHRASE - 1]
        codes, count = np.frombuffer(part.encode("utf-32-le"), "<u4"), len(part) - PHRASE + 1
        mixed = sum(codes[at : at + count] * mixer for at, mixer in enumerate(_MIXERS))
        for at in np.flatnonzero(mixed >> 29 == 0).tolist():
            yield hashlib.blake2s(part[at : at + PHRASE].encode(), digest_size=MARK_BYTES).digest()
