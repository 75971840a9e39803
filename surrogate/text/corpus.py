"""Text as articles: reading them, their hashes, and keeping sets of them apart."""

import hashlib
import json
import re
import unicodedata
import zlib
from bisect import bisect
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...runtime.errors import HdccError
from ...runtime.files import PathLike

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
SHORTEST_SECTION = 1000
SHORT_HASH = 10
"""A mesh records only so many digits of each article's hash, since they count in its size."""
_SENTENCE_END = re.compile(r"[.!?\u061f\u0964](?= )|[\u3002\uff01\uff1f]")
_SPACE, _LONG_SPACE = re.compile(" "), re.compile(r"\s{2,}")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HASH = re.compile(rf'\b[0-9a-f]{{64}}\b|(?<=")[0-9a-f]{{{SHORT_HASH}}}(?=")')


@dataclass(frozen=True)
class Article:
    title: str
    text: str
    section: tuple[str, int] | None = None
    """For a section of one plain text file: the hash of the whole, and its place there."""

    @cached_property
    def sha256(self) -> str:
        """The same for the same words, however they were spaced or stored."""
        return hashlib.sha256(_words(unicodedata.normalize("NFC", self.text)).encode()).hexdigest()

    def is_among(self, hashes: Collection[str]) -> bool:
        """Whether `hashes` has this article, a section of it, or the file it is a section of."""
        if not hashes:
            return False
        kin = [self.section[0]] if self.section else [part.sha256 for part in _sections(self)]
        return any(sha in hashes or sha[:SHORT_HASH] in hashes for sha in (self.sha256, *kin))


def read_articles(path: PathLike) -> list[Article]:
    """The distinct articles of a plain text file, a folder, JSON Lines or SQuAD JSON."""
    source = Path(path)
    if source.is_dir():
        files = (file for file in sorted(source.rglob("*")) if file.is_file())
        visible = (f for f in files if "/." not in f"/{f.relative_to(source).as_posix()}")
        articles = [article for file in visible for article in _read_file(file)]
    elif source.suffix.lower() in (".json", *JSON_LINES):
        articles = _read_file(source)
    else:
        articles = list(_sections(*_read_file(source)))
    distinct = {article.sha256: article for article in articles if article.text}
    if not distinct:
        raise HdccError(f"there is no text in {path}")
    return list(distinct.values())


def read_manifest(path: PathLike) -> set[str]:
    """The article hashes in a report, or in any text file that lists them."""
    advice = "give the --json report of an earlier run, in UTF-8"
    hashes = set(_HASH.findall(_read_text(Path(path), advice).lower()))
    if not hashes:
        raise HdccError(f"{path} lists no article hashes: {advice}")
    return hashes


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
    articles: Sequence[Article], shares: Sequence[float], seed: int = 0
) -> list[list[Article]]:
    """Disjoint sets: one for each of `shares`, with at least one article, after one of the rest."""
    counts = [max(1, round(share * len(articles))) for share in shares]
    if sum(counts) >= len(articles):
        raise HdccError(
            f"the text has {len(articles)} usable article(s), too few to keep "
            f"{len(shares) + 1} sets apart: give more text. A file in a folder is one article, "
            "and so are all records with one title"
        )
    rest, parts = shuffled(articles, seed), []
    for count in counts:
        parts.append(rest[-count:])
        rest = rest[:-count]
    return [rest, *parts]


def _read_text(path: Path, advice: str = "save it so, and unpack it if it is packed") -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise HdccError(f"{path} is not UTF-8 text (byte {error.start}): {advice}") from None
    if "\0" in text:
        raise HdccError(f"{path} is not UTF-8 text (it has a zero byte): {advice}")
    return text


def _read_file(path: Path) -> list[Article]:
    if (suffix := path.suffix.lower()) in TABLES:
        raise HdccError(f"{path} is a table: save its column of text as JSON Lines or plain text")
    text = _read_text(path)
    if suffix in JSON_LINES:
        lines = enumerate((line.removeprefix("\ufeff") for line in text.split("\n")), 1)
        return _joined(
            _record(_parse(s, path, n), f"{path}, line {n}") for n, s in lines if s.strip()
        )
    if suffix != ".json":
        if _JSON_START.match(
            text
        ):  # scored as prose, its brackets and keys would skew every figure
            raise HdccError(f"{path} holds JSON: name it .json, or .jsonl if it is JSON Lines")
        return [_article(path.name, text)]
    data = _parse(text, path)
    records = data.get("data", [data]) if isinstance(data, dict) else data
    if not isinstance(records, list):
        raise HdccError(f"{path} is neither SQuAD JSON nor a list of articles")
    return _joined(_record(record, f"{path}, record {n}") for n, record in enumerate(records, 1))


def _joined(records: Iterable[Article]) -> list[Article]:
    """Records that share a title are the paragraphs of one article."""
    titled: dict[str | int, list[Article]] = {}
    for index, record in enumerate(records):
        titled.setdefault(record.title or index, []).append(record)
    return [_article(same[0].title, "\n\n".join(a.text for a in same)) for same in titled.values()]


def _parse(text: str, path: Path, line: int | None = None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if line is None and error.msg == "Extra data":
            fault += "; name it .jsonl if it is JSON Lines"
        elif line == 1 and text.strip() in ("[", "{"):
            fault += "; name it .json if it is one JSON value over many lines"
        raise HdccError(f"{path}, line {line or error.lineno} is not JSON: {fault}") from None
    except (ValueError, RecursionError) as error:  # numbers or nesting past Python's limits
        raise HdccError(f"cannot read {path}: {error}") from None


def _record(record: Any, where: str) -> Article:
    match record:
        case str(text):
            return _article("", text)
        case {"text": str(text)}:
            return _article(record.get("title") or "", text)
        case {"paragraphs": list(paragraphs)}:
            texts: list[Any] = [isinstance(p, dict) and p.get("context") for p in paragraphs]
            if not all(isinstance(text, str) for text in texts):
                raise HdccError(f'{where} has a paragraph with no "context" string')
            return _article(record.get("title") or "", "\n\n".join(texts))
        case dict() if others := [json.dumps(k) for k in record if isinstance(record[k], str)]:
            raise HdccError(f'{where} has no "text" string, only {", ".join(others[:8])}')
    raise HdccError(f'{where} has no "text" string')


def _article(title: object, text: str) -> Article:
    whole = text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
    return Article(str(title), unicodedata.normalize("NFC", whole.replace("\r\n", "\n")).strip())


def _sections(whole: Article) -> Iterator[Article]:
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
    """Each break with the least hash nearby, so that an edit moves no distant cut."""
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
    """Sentence ends, and each word's end where sentences are too long to serve, as in code."""
    ends = [end.end() for end in _SENTENCE_END.finditer(words)]
    for start, stop in pairwise([0, *ends, len(words)]):
        if stop - start > SHORTEST_SECTION:
            yield from (space.start() for space in _SPACE.finditer(words, start + 1, stop))
        yield stop


def _words(text: str) -> str:
    return " ".join(text.split())
