"""Choosing training and validation passages, from articles that are kept apart and from text that
the model writes.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from ...compiler import Mesh
from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ..hosts import Host
from ..hosts.arrays import Tokens
from ..text.corpus import (
    SHORT_HASH,
    Article,
    Corpus,
    corpus_digest,
    leave_out,
    shuffled,
    split_articles,
)
from ..text.passages import Passages, check_passage_size, draw_passages, fills
from ..text.reading import read_corpora, read_manifest
from ..text.written import LONGEST_PIECE, Written
from .lengths import Drawn, Lengths
from .mix import Mix
from .store import Store

VALIDATION_SHARE = 0.1
VALIDATION_TOKENS = 4096
BLEND = 0.125
WRITTEN_TOKENS, WRITTEN_CHAT_TOKENS = 172_032, 131_072
"""Unless told otherwise, the model writes at most this much, since writing costs more than reading.
A chat model writes longer pieces, which cost more still."""
WRITTEN_SHARES = {"prose": 0.78, "code": 0.14, "data": 0.04, "languages": 0.04, "chat": 0.8}
"""A mesh needs less code than prose to do as well on it."""
PIECE = 128
"""Text is written in pieces of this length, but for a chat model, whose replies need longer."""
SAMPLE_PASSAGES, SAMPLE_TOKENS = 4, 128
VALIDATION_SEED = 1 << 32
"""Added to the seed of text written for validation."""


@dataclass(frozen=True)
class Source:
    """The articles that a command may use. None: the model writes them."""

    articles: list[Article] | None = None
    left_out: int = 0
    keep_text: bool = False
    """Let a mesh's samples be activations of the articles, from which they can be read back."""
    blend: float = BLEND
    """With articles: the share of the training text that the model writes, from 0 and below 1."""
    unread: dict[str, int] = field(default_factory=dict)
    """What reading left out: see `Corpus.left_out`."""

    def __post_init__(self) -> None:
        if not 0 <= self.blend < 1:
            raise HdccError(f"--blend is a share from 0 and below 1, not {self.blend}")

    @classmethod
    def read(
        cls, text: PathLike | None, exclude: Sequence[PathLike] = (), column: str | None = None
    ) -> "Source":
        return cls.of(read_corpora([text], column)[0], exclude)

    @classmethod
    def of(cls, corpus: Corpus | None, exclude: Sequence[PathLike] = ()) -> "Source":
        excluded = {sha for path in exclude for sha in read_manifest(path)}
        if corpus is None:
            return cls()
        if not (usable := leave_out(corpus.articles, excluded)):
            raise HdccError(f"all {len(corpus.articles)} articles of the text are excluded")
        return cls(usable, len(corpus.articles) - len(usable), unread=corpus.left_out)

    def describe(self) -> dict[str, Any]:
        return {
            "written_by_model": self.articles is None,
            "sha256": self.articles and corpus_digest(self.articles),
            "left_out": self.left_out,
            "unread": self.unread,
        }

    def passages_for(self, host: Host, wanted_tokens: int, tokens: int) -> int:
        """How many passages to ask for by default."""
        most = WRITTEN_CHAT_TOKENS if host.template else WRITTEN_TOKENS
        return max(1, (wanted_tokens if self.articles else min(wanted_tokens, most)) // tokens)


@dataclass(frozen=True)
class Split:
    train: Mix
    validation: Passages
    """These passages have the shortest length, and come only from the articles if there are any."""
    samples: Passages
    """A mesh keeps these passages' activations. Those reveal their text, so the model wrote it."""
    scored: int
    """The last so many positions of each validation passage count."""
    seed: int
    source: Source
    written_tokens: int
    """How many of the training tokens the model wrote."""

    def manifests(self) -> dict[str, list[str]]:
        """What a mesh carries, so that no evaluation scores these articles. Short, as its bytes
        count against the budget; written text needs none, as evaluation uses other prompts.
        """
        sets = {"train": self.train.articles, "validation": self.validation.articles}
        return {name: [sha[:SHORT_HASH] for sha in hashes] for name, hashes in sets.items()}

    def drawn_articles(self, *sets: Literal["train", "validation"]) -> list[Article]:
        hashes = {sha for name in sets for sha in getattr(self, name).articles}
        return [article for article in self.source.articles or () if article.sha256 in hashes]

    def describe(self) -> dict[str, Any]:
        lengths = Counter(self.train.lengths.tolist())
        return self.source.describe() | {
            "tokens": self.validation.tokens.shape[1],
            "scored": self.scored,
            "seed": self.seed,
            "train": {
                "passages": len(self.train),
                "tokens": self.train.size,
                "written_tokens": self.written_tokens,
                "lengths": {str(length): count for length, count in sorted(lengths.items())},
                "too_short": self.train.too_short,
                "manifest": self.train.articles,
            },
            "validation": {
                "passages": len(self.validation),
                "too_short": self.validation.too_short,
                "manifest": self.validation.articles,
            },
        }


def validation_passages(passages: int, tokens: int) -> int:
    """How many passages validate by default, where so many train."""
    return max(1, min(passages, max(4, VALIDATION_TOKENS // tokens)))


def split_text(
    store: Store,
    source: Source,
    passages: int,
    tokens: int = 64,
    *,
    scored: int | None = None,
    validation: int | None = None,
    seed: int = 0,
    mesh: Mesh | None = None,
) -> Split:
    """Up to `passages * tokens` tokens to train on, in passages of `tokens` and longer, and up to
    `validation` passages from other articles.

    No article that `mesh` was trained on goes to validation.
    """
    host, scored = store.host, tokens // 2 if scored is None else scored
    check_passage_size(host, passages, tokens)
    if not 1 <= scored <= tokens:
        raise HdccError(f"cannot score {scored} positions of a passage of {tokens} tokens")
    validation = validation or validation_passages(passages, tokens)
    lengths, total = Lengths(host, tokens), passages * tokens
    # Written text has no manifest, so an existing mesh is validated on text that it has not seen.
    own_seed = VALIDATION_SEED * (1 + (int(mesh.digest()[:8], 16) if mesh else 0)) + seed
    if source.articles is None:
        drawn, to_write = Drawn([], []), total
        held = _written(store, validation, tokens, own_seed).passages()
    else:
        train, apart = _set_apart(store, source.articles, tokens, seed, mesh)
        held = draw_passages(host, apart, validation, tokens, seed)
        drawn = lengths.from_articles(train, round((1 - source.blend) * total), seed)
        to_write = round(drawn.size * source.blend / (1 - source.blend))
        to_write = max(to_write, lengths.tokens_lacking(drawn)) if source.blend else 0
        to_write = min(to_write, total - drawn.size)

    blended: list[Tokens] = []
    if to_write >= tokens:
        written = _written(store, math.ceil(to_write / lengths.middle), lengths.middle, seed)
        blended = lengths.from_written(written, to_write)
    if source.keep_text and drawn.parts:
        samples = drawn.parts[0]
    elif blended and len(written.tokens) >= SAMPLE_PASSAGES:
        samples = written.tokens
    else:
        samples = _written(store, SAMPLE_PASSAGES, tokens, seed).tokens
    samples = samples[:: max(1, len(samples) // SAMPLE_PASSAGES)][:SAMPLE_PASSAGES, :SAMPLE_TOKENS]
    return Split(
        Mix.dealt([*drawn.parts, *blended], drawn.articles, drawn.too_short),
        held,
        Passages(samples, np.arange(len(samples)), []),
        scored,
        seed,
        source,
        sum(part.size for part in blended),
    )


def _written(store: Store, count: int, tokens: int, seed: int) -> Written:
    piece = LONGEST_PIECE if store.host.template else PIECE
    return store.written(count, tokens, seed, shares=WRITTEN_SHARES, longest_piece=piece)


def _set_apart(
    store: Store, articles: list[Article], tokens: int, seed: int, mesh: Mesh | None
) -> tuple[list[Article], list[Article]]:
    """The articles to train on, and those to validate on."""
    usable = partial(fills, store.host, tokens)
    train, held = split_articles(articles, [VALIDATION_SHARE], seed, usable)
    trained_on = set(mesh.provenance.get("articles", {}).get("train", ()) if mesh else ())
    if any(article.is_among(trained_on) for article in held):
        held = shuffled(leave_out(articles, trained_on), seed)[-len(held) :]
        train = leave_out(articles, {article.sha256 for article in held})
    if not held:
        raise HdccError("the mesh was trained on every article, which leaves none to validate")
    return train, held
