"""Passages of equal length, drawn from articles or written by the model itself."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...compiler.progress import track
from ...runtime.errors import HdccError
from ..hosts import Host
from .corpus import Article, shuffled

WRITTEN_AT_ONCE = 256
CACHED_AT_ONCE = 1 << 28
"""The most blocks times tokens times width, for the articles being written together."""
TOKENS_IN_A_BIN = 256


@dataclass(frozen=True)
class Passages:
    tokens: NDArray[np.int64]
    """[passages, tokens]. Each starts with the model's BOS, if it wants one."""
    groups: NDArray[np.int64]
    """The article of each passage, numbered from 0: the unit of the bootstrap."""
    articles: list[str]
    """The hashes of the articles drawn from: the manifest."""

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, share: slice) -> "Passages":
        """Some of the passages, with the group numbers and the manifest of the whole."""
        return Passages(self.tokens[share], self.groups[share], self.articles)


def draw_passages(
    host: Host, articles: Iterable[Article], count: int, tokens: int, seed: int = 0
) -> Passages:
    """Up to `count` passages that do not overlap, taken from each article in turn."""
    opening = _opening(host, count, tokens)
    length = tokens - len(opening)
    random = np.random.default_rng(seed)
    pools, manifest = [], []
    for hashes, ids in _long_enough(host, shuffled(articles, seed), length):
        pool = np.array(ids[: len(ids) // length * length]).reshape(-1, length)
        pools.append(random.permutation(pool)[:count])
        manifest += hashes
        if len(pools) == count:
            break
    if not pools:
        raise HdccError(f"no article has {length} tokens: lower --tokens, or give longer text")
    turns = sorted((turn, group) for group, pool in enumerate(pools) for turn in range(len(pool)))
    del turns[count:]
    rows = [[*opening, *pools[group][turn]] for turn, group in turns]
    return Passages(np.array(rows, np.int64), np.array([group for _, group in turns]), manifest)


def write_articles(host: Host, count: int, tokens: int, seed: int = 0) -> list[Article]:
    """Articles that the model samples from its own distribution, each good for one passage."""
    _opening(host, count, tokens)
    tokenizer, random = host.tokenizer, np.random.default_rng(seed)
    starts = (host.bos, tokenizer.bos_token_id, tokenizer.eos_token_id, *host.encode("\n"))
    start = next(token for token in starts if token is not None)
    special = [token for token in tokenizer.all_special_ids if token < host.vocabulary]
    known = min(host.vocabulary, max(tokenizer.get_vocab().values()) + 1)
    length = tokens + tokens // 8 + 2  # text may come to fewer tokens when it is read again
    length = min(length, host.context or length)
    articles = []
    together = min(WRITTEN_AT_ONCE, CACHED_AT_ONCE // (host.depth * length * host.width) or 1)
    for done in track(range(0, count, together), "Writing text"):
        step = host.decoder()
        columns = [np.full(min(together, count - done), start)]
        for _ in range(length):
            logits = step(columns[-1][:, None])[:, :known]
            logits[:, special] = -np.inf
            columns.append(sample(logits, random))
        articles += [Article("", tokenizer.decode(row)) for row in np.array(columns[1:]).T.tolist()]
    return articles


def sample(logits: NDArray[np.float32], random: np.random.Generator) -> NDArray[np.int64]:
    """A token for each row: first a bin of them, which spares a running sum over the vocabulary."""

    def choose(weights: NDArray[np.float32]) -> NDArray[np.int64]:
        sums = weights.cumsum(-1, dtype=np.float64)
        return np.asarray((sums <= random.random((len(sums), 1)) * sums[:, -1:]).sum(-1))

    count, size = logits.shape
    odds = np.zeros((count, size + -size % TOKENS_IN_A_BIN), np.float32)
    np.exp(logits - logits.max(-1, keepdims=True), out=odds[:, :size])
    bins = odds.reshape(count, -1, TOKENS_IN_A_BIN)
    chosen = choose(bins.sum(-1))
    return chosen * TOKENS_IN_A_BIN + choose(bins[np.arange(count), chosen])


def _opening(host: Host, count: int, tokens: int) -> list[int]:
    """What every passage starts with, once the request is known to make sense."""
    if count < 1 or tokens < 2:
        raise HdccError(f"{count} passages of {tokens} tokens: the least is 1 passage of 2 tokens")
    if host.context and tokens > host.context:
        raise HdccError(f"{tokens} tokens is past the context of {host.name}, {host.context}")
    return [] if host.bos is None else [host.bos]


def _long_enough(
    host: Host, articles: list[Article], length: int
) -> Iterator[tuple[list[str], list[int]]]:
    """Hashes and tokens of the articles that hold a passage. Short sections join the next."""
    hashes: list[str] = []
    ids: list[int] = []
    following = None
    for article in articles:
        if article.section is None or article.section != following:
            hashes, ids = [], []
        following = article.section and (article.section[0], article.section[1] + 1)
        hashes.append(article.sha256)
        ids += host.encode(article.text)
        if len(ids) >= length:
            yield hashes, ids
            hashes, ids = [], []
