"""Passages: rows of tokens, drawn from articles. Each starts at the model's position 0."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import HdccError
from ..hosts import ChatRefused, ModelTokenizer
from ..notes import note
from .corpus import Article, shuffled

ENCODED_AT_ONCE = 1 << 16
"""So many characters are tokenized at a time, since each takes over a hundred bytes of memory."""
LONGEST_TOKEN = 32
"""No passage of any text has more characters than this for each token, on average."""

Ids = NDArray[np.int32]


@dataclass(frozen=True)
class Passages:
    tokens: NDArray[np.int64]
    """[passages, tokens]. Each starts as the model's tokenizer or chat template starts a text."""
    groups: NDArray[np.int64]
    """The article of each passage, numbered from 0: the unit of the bootstrap."""
    articles: list[str]
    """The hashes of the articles drawn from: the manifest."""
    too_short: int = 0
    """How many articles were passed over because they do not fill a passage."""

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, share: slice) -> "Passages":
        """Some of the passages, with the group numbers and the manifest of the whole."""
        return replace(self, tokens=self.tokens[share], groups=self.groups[share])


def check_passage_size(tokenizer: ModelTokenizer, count: int, tokens: int) -> None:
    if count < 1 or tokens < (least := max(2, len(tokenizer.start_tokens) + 1)):
        raise HdccError(
            f"{count} passages of {tokens} tokens: the least is 1 passage of {least} tokens"
        )
    if tokenizer.context and tokens > tokenizer.context:
        raise HdccError(
            f"{tokens} tokens is past the context of {tokenizer.name}, {tokenizer.context}"
        )


def tokens_of(tokenizer: ModelTokenizer, article: Article, most: int | None = None) -> list[int]:
    """An article from its start, up to `most` tokens. A chat goes through the model's template."""
    enough = most and most * LONGEST_TOKEN + ENCODED_AT_ONCE // 64
    if not (article.messages and tokenizer.template):
        return [*tokenizer.start_tokens, *tokenizer.encode(article.text[:enough])][:most]
    messages = [message | {"content": message["content"][:enough]} for message in article.messages]
    return tokenizer.encode_chat(messages)[:most]


def _around_the_reply(tokenizer: ModelTokenizer, article: Article, tokens: int) -> list[int]:
    """A chat's passage. If need be, the start of the prompt is cut out, but for its first token, so
    that the second half is the reply: many chats share a system prompt longer than a passage.
    """
    roles = [message["role"] for message in article.messages]
    if not (tokenizer.template and "assistant" in roles[1:]):
        return tokens_of(tokenizer, article, tokens)
    prompt = article.messages[: roles.index("assistant", 1)]
    reply = len(tokenizer.encode_chat(prompt, reply=True))
    ids = tokens_of(tokenizer, article, reply + tokens)
    kept, cut = (
        len(tokenizer.start_tokens) or 1,
        max(0, min(reply - tokens // 2, len(ids) - tokens)),
    )
    return (ids[:kept] + ids[kept + cut :])[:tokens]


def fills(tokenizer: ModelTokenizer, tokens: int, article: Article) -> bool:
    """Whether a passage can come from this article. Sections join, so they all count."""
    try:
        joins = article.section is not None and article.section[0] != article.sha256
        return joins or len(tokens_of(tokenizer, article, tokens)) == tokens
    except ChatRefused:
        return True  # drawing it names the true cause


def draw_passages(
    tokenizer: ModelTokenizer, articles: Iterable[Article], count: int, tokens: int, seed: int = 0
) -> Passages:
    """Up to `count` passages that do not overlap, taken from each article in turn.

    A chat gives one passage, which reaches its first reply.
    """
    return draw_mixed(tokenizer, articles, {tokens: count}, seed)[0]


def draw_mixed(
    tokenizer: ModelTokenizer, articles: Iterable[Article], counts: Mapping[int, int], seed: int = 0
) -> list[Passages]:
    """`draw_passages` for each length in `counts`, longest first, with no text used twice.

    The tokens that a length cannot get go to the next. The lengths share one manifest.
    """
    drawing, drawn, owed = _Drawing(tokenizer, shuffled(articles, seed), seed), [], 0
    for tokens in sorted(counts, reverse=True):
        count = counts[tokens] + owed // tokens
        rows = drawing.rows(count, tokens)
        owed = (count - len(rows)) * tokens
        drawn += [rows] if rows else []
    drawing.refusals.account(bool(drawn))
    if not drawn:
        tokens, passed = min(counts), drawing.unused
        longest = max((len(tokens_of(tokenizer, article)) for article in passed), default=0)
        raise HdccError(
            f"no article of the {len(passed):,} to draw from fills a passage of {tokens} tokens, "
            f"and the longest has {longest}: lower --tokens, or give longer text"
        )
    manifest = [sha for pool in drawing.pools for sha in pool.hashes]
    return [_passages(rows, manifest, drawing.too_short) for rows in drawn]


def draw_whole(
    tokenizer: ModelTokenizer,
    articles: Iterable[Article],
    count: int,
    most_tokens: int,
    seed: int = 0,
) -> list[Passages]:
    """Up to `count` articles, each from its start to its end or to `most_tokens`.

    There is one `Passages` for each length that occurs, longest first, and they share a manifest.
    """
    check_passage_size(tokenizer, count, most_tokens)
    by_length, manifest, too_short = defaultdict(list), list[str](), 0
    refusals = _Refusals(tokenizer, tokens_of)
    for article in shuffled(articles, seed):
        if (row := refusals.tokens(article, most_tokens)) is None:
            continue
        if len(row) < 2:
            too_short += 1
            continue
        by_length[len(row)].append((len(manifest), row))
        manifest.append(article.sha256)
        if len(manifest) == count:
            break
    refusals.account(bool(manifest))
    if not manifest:
        raise HdccError("no article has two tokens: give longer text")
    return [_passages(by_length[n], manifest, too_short) for n in sorted(by_length, reverse=True)]


Row = tuple[int, list[int]]
"""A passage's group, and its tokens."""


def _passages(rows: list[Row], manifest: list[str], too_short: int) -> Passages:
    groups, tokens = (np.array(part, np.int64) for part in zip(*rows, strict=True))
    return Passages(tokens, groups, manifest, too_short)


class _Refusals:
    """A few chats that the template refuses are left out. If it takes none, that is an error."""

    def __init__(
        self, tokenizer: ModelTokenizer, take: Callable[[ModelTokenizer, Article, int], list[int]]
    ) -> None:
        self._tokenizer, self._take, self._causes = tokenizer, take, list[str]()

    def tokens(self, article: Article, most: int) -> list[int] | None:
        try:
            return self._take(self._tokenizer, article, most)
        except ChatRefused as error:
            self._causes.append(str(error))
            return None

    def account(self, drew: bool) -> None:
        if self._causes and not drew:
            raise HdccError(self._causes[0])
        if self._causes:
            note(f"Left out {len(self._causes):,} chat(s), since {self._causes[0]}")


@dataclass
class _Pool:
    """The text of one article, or of adjacent sections, that no passage has taken yet."""

    hashes: list[str]
    start_tokens: list[int]
    free: list[Ids]
    unread: list[str]
    """Pieces of a long article, which are encoded only when they are needed."""

    def rows(
        self, tokenizer: ModelTokenizer, tokens: int, random: np.random.Generator
    ) -> Iterator[list[int]]:
        length = tokens - len(self.start_tokens)
        while True:
            while self.unread and all(len(run) < length for run in self.free):
                piece = self.unread.pop(random.integers(len(self.unread)))
                self.free.append(np.array(tokenizer.encode(piece), np.int32))
            cuts = (np.split(run, range(length, len(run), length)) for run in self.free)
            parts = [part for cut in cuts for part in cut]
            if not (whole := [part for part in parts if len(part) == length]):
                return
            self.free = [part for part in parts if len(part) < length]
            self.free += [whole[n] for n in random.permutation(len(whole))[::-1]]
            for _ in whole:
                yield [*self.start_tokens, *self.free.pop().tolist()]


class _Drawing:
    def __init__(self, tokenizer: ModelTokenizer, articles: list[Article], seed: int) -> None:
        self._tokenizer, self._random = tokenizer, np.random.default_rng(seed)
        self.unused, self.pools, self.too_short = articles, list[_Pool](), 0
        self.refusals = _Refusals(tokenizer, _around_the_reply)

    def rows(self, count: int, tokens: int) -> list[Row]:
        """Articles that have given nothing yet go first."""
        first = len(self.pools)
        self._open(count, tokens)
        groups = [*range(first, len(self.pools)), *range(first)]
        turns = {n: self.pools[n].rows(self._tokenizer, tokens, self._random) for n in groups}
        rows: list[Row] = []
        while turns and len(rows) < count:
            for group in list(turns)[: count - len(rows)]:
                if row := next(turns[group], None):
                    rows.append((group, row))
                else:
                    del turns[group]
        return rows

    def _open(self, count: int, tokens: int) -> None:
        """Make up to `count` more pools that each hold a passage. Short sections join the next."""
        tokenizer, wanted, waiting = self._tokenizer, len(self.pools) + count, iter(self.unused)
        check_passage_size(tokenizer, count, tokens)
        short: list[Article] = []
        joined, ids = 0, list[int]()  # the last so many of `short` are adjacent, and have these
        for article in waiting:
            if not (joined and _follows(article, short[-1])):
                joined, ids = 0, []
            pieces: list[str] = []
            if not article.messages:
                pieces = _pieces(article.text, max(ENCODED_AT_ONCE, tokens * LONGEST_TOKEN))
                if len(pieces) == 1:
                    ids += tokenizer.encode(pieces.pop())
            elif (start := self.refusals.tokens(article, tokens)) is None:
                continue
            else:
                ids = start
            short.append(article)
            joined += 1
            before = [] if article.messages else tokenizer.start_tokens
            if pieces or len(before) + len(ids) >= tokens:
                hashes = [each.sha256 for each in short[-joined:]]
                self.pools.append(_Pool(hashes, before, [np.array(ids, np.int32)], pieces))
                del short[-joined:]
                joined = 0
                if len(self.pools) == wanted:
                    break
        self.unused, self.too_short = [*short, *waiting], len(short)


def _follows(article: Article, before: Article) -> bool:
    section = before.section and (before.section[0], before.section[1] + 1)
    return section is not None and article.section == section


def _pieces(text: str, size: int) -> list[str]:
    """From `size` to twice that many characters each, cut before a space where there is one."""
    pieces, start = [], 0
    while len(text) - start > 2 * size:
        space = text.find(" ", start + size, start + size + size // 2)
        stop = start + size if space < 0 else space
        pieces.append(text[start:stop])
        start = stop
    return [*pieces, text[start:]]
