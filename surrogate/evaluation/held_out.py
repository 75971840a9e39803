"""Choosing the text to score, apart from all that the meshes and the controls have seen."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any, Self

from ...compiler.prompts import SCORING, SHARES
from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from .. import sharding
from ..hosts import Host
from ..text.corpus import Article, Corpus, leave_out
from ..text.overlap import Seen, apart_from
from ..text.passages import Passages, draw_passages
from ..text.reading import read_corpora, read_manifest
from ..text.written import Written, write
from .protocol import Protocol

SCORED_TEXT_SEED = 1 << 32
"""Added to the seed of text written for scoring, so that no fit made the same random choices."""


@dataclass(frozen=True)
class Sources:
    """The user's text."""

    scored: Corpus | None
    """The text to score, or None if the model writes it."""
    training: list[Article] | None
    excluded: set[str]
    files: dict[str, Any]
    """The names of the files, without their folders."""

    @classmethod
    def read(
        cls,
        text: PathLike | Corpus | list[Article] | None,
        training: PathLike | None,
        exclude: Sequence[PathLike],
        column: str | None,
    ) -> Self:
        loaded = Corpus(text) if isinstance(text, list) else text
        path, corpus = (None, loaded) if isinstance(loaded, Corpus) else (loaded, None)
        scored, for_mean = read_corpora([path, training], column)
        return cls(
            corpus or scored,
            for_mean.articles if for_mean else None,
            {sha for manifest in exclude for sha in read_manifest(manifest)},
            {
                "text": path and Path(path).name,
                "training": training and Path(training).name,
                "exclude": [Path(manifest).name for manifest in exclude],
            },
        )

    def file_names(self, quoted: bool) -> dict[str, Any]:
        return self.files if quoted else {"text": None, "training": None, "exclude": []}


@dataclass(frozen=True)
class ScoredText:
    passages: Passages
    given: list[Article] | None
    """The user's articles that the passages are from. None: they are the written ones."""
    written: Passages
    kinds: list[str]
    """The kind of text, such as prose or code, of each written passage."""
    account: dict[str, Any]
    """What the report says of the passages."""


def choose_text(
    host: Host, sources: Sources, seen: Mapping[str, Seen], protocol: Protocol
) -> ScoredText:
    """The passages to score. Beside the user's text, the model writes half as many of its own,
    equally of each kind, for the slices and for the quoted continuations.
    """
    if sources.scored is None:
        written = _write(host, protocol.passages, SHARES, protocol)
        passages = written.passages()
        return ScoredText(passages, None, passages, written.kinds, _written_account(passages))
    passages, given, account = _draw(host, sources.scored, sources, seen, protocol)
    count = max(
        max(protocol.passages // 2, len(SCORING)) if protocol.slices else 0,
        0 if protocol.quote_text else protocol.continuations,
    )
    equal = dict.fromkeys(SCORING, 1.0)
    written = _write(host, count, equal, protocol) if count else Written(passages.tokens[:0], [])
    return ScoredText(passages, given, written.passages(), written.kinds, account)


def _write(host: Host, count: int, shares: Mapping[str, float], protocol: Protocol) -> Written:
    seed = protocol.seed + SCORED_TEXT_SEED
    return sharding.led(partial(write, host, SCORING, count, protocol.tokens, seed, shares=shares))


def _written_account(passages: Passages) -> dict[str, Any]:
    """Text written from the scoring prompts did not exist when anything was fitted."""
    return _counts(passages) | {
        "written_by_model": True,
        "sha256": hashlib.sha256(passages.tokens.astype("<i8").tobytes()).hexdigest(),
        "articles": len(passages),
        "left_out": dict.fromkeys(("fitted", "excluded", "training"), 0),
        "reused": 0,
        "unchecked": [],
        "doubt": None,
        "held_out": True,
    }


def _draw(
    host: Host, corpus: Corpus, sources: Sources, seen: Mapping[str, Seen], protocol: Protocol
) -> tuple[Passages, list[Article], dict[str, Any]]:
    """Passages of the user's text, the articles that they are from, and the report's account."""
    articles = corpus.articles
    overlap = reduce(or_, seen.values(), Seen()).check(articles)
    unseen = leave_out(overlap.fresh, sources.excluded)
    allowed = articles if protocol.allow_seen else unseen
    if not allowed:
        raise HdccError(
            f"all {len(articles)} articles were fitted on or excluded: give other text, "
            "or --allow-seen for a result that is not held out"
        )
    usable = apart_from(allowed, sources.training) if sources.training else allowed
    if not usable:
        raise HdccError("all of the text is in --train-text too: give separate texts")
    left_out = {"fitted": len(overlap.seen), "excluded": len(overlap.fresh) - len(unseen)}
    if protocol.allow_seen:
        left_out = dict.fromkeys(left_out, 0)

    passages = draw_passages(host, usable, protocol.passages, protocol.tokens, protocol.seed)
    reused = len({*passages.articles} - {article.sha256 for article in unseen})
    account = {
        **corpus.describe(),
        **_counts(passages),
        "written_by_model": False,
        "left_out": left_out | {"training": len(allowed) - len(usable)},
        "reused": reused,
        "unchecked": [label for label, one in seen.items() if one.spacing is None],
        "doubt": overlap.doubt,
        "held_out": False if reused else None if overlap.doubt else True,
    }
    by_hash = {article.sha256: article for article in usable}
    return passages, [by_hash[sha] for sha in passages.articles], account


def _counts(passages: Passages) -> dict[str, Any]:
    return {
        "passages": len(passages),
        "groups": len(set(passages.groups.tolist())),
        "too_short": passages.too_short,
        "manifest": passages.articles,
    }
