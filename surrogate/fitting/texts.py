"""Choosing training and validation passages, from articles that are kept apart."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...compiler import Mesh
from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ..text.corpus import (
    SHORT_HASH,
    Article,
    Corpus,
    corpus_digest,
    leave_out,
    shuffled,
    split_articles,
)
from ..text.passages import Passages, draw_passages
from ..text.reading import read_corpora, read_manifest
from .store import Store

VALIDATION_SHARE = 0.1
VALIDATION_TOKENS = 4096
BLEND = 0.125
WRITTEN_TOKENS = 1 << 17
"""Unless told otherwise, the model writes at most this much: writing costs more than reading."""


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

    def passages_for(self, wanted_tokens: int, tokens: int) -> int:
        """How many passages to ask for by default."""
        most = wanted_tokens if self.articles else min(wanted_tokens, WRITTEN_TOKENS)
        return max(1, most // tokens)


@dataclass(frozen=True)
class Split:
    train: Passages
    validation: Passages
    scored: int
    """The last so many positions of each validation passage count."""
    seed: int
    source: Source

    def manifests(self) -> dict[str, list[str]]:
        """What a mesh carries, so that no evaluation scores these articles. Short, as its bytes
        count against the budget; written text needs none, as evaluation writes with other seeds.
        """
        if self.source.articles is None:
            return {"train": [], "validation": []}
        sets = {"train": self.train, "validation": self.validation}
        return {name: [sha[:SHORT_HASH] for sha in p.articles] for name, p in sets.items()}

    def describe(self) -> dict[str, Any]:
        articles = self.source.articles
        return {
            "written_by_model": articles is None,
            "sha256": articles and corpus_digest(articles),
            "left_out": self.source.left_out,
            "unread": self.source.unread,
            "tokens": self.train.tokens.shape[1],
            "scored": self.scored,
            "seed": self.seed,
            "train": {"passages": len(self.train), "manifest": self.train.articles},
            "validation": {"passages": len(self.validation), "manifest": self.validation.articles},
        }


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
    """Up to `passages` to train on, and up to `validation` from other articles.

    No article that `mesh` was trained on goes to validation.
    """
    host, scored = store.host, tokens // 2 if scored is None else scored
    if not 1 <= scored <= tokens:
        raise HdccError(f"cannot score {scored} positions of a passage of {tokens} tokens")
    validation = validation or max(1, min(passages, max(4, VALIDATION_TOKENS // tokens)))
    if source.articles is None:
        # Written text has no manifest, so an existing mesh gets text that it cannot have seen.
        own_seed = seed + (int(mesh.digest()[:8], 16) << 33 if mesh else 0)
        written = store.written(passages + validation, tokens, own_seed)
        distinct = list({article.sha256: article for article in written}.values())
        train, held = split_articles(distinct, [validation / len(written)], seed)
    else:
        train, held = split_articles(source.articles, [VALIDATION_SHARE], seed)
        trained_on = set(mesh.provenance.get("articles", {}).get("train", ()) if mesh else ())
        if any(article.is_among(trained_on) for article in held):
            held = shuffled(leave_out(source.articles, trained_on), seed)[-len(held) :]
            train = leave_out(source.articles, {article.sha256 for article in held})
        if not held:
            raise HdccError("the mesh was trained on every article, which leaves none to validate")
    return Split(
        draw_passages(host, train, passages, tokens, seed),
        draw_passages(host, held, validation, tokens, seed),
        scored,
        seed,
        source,
    )
