"""Choosing the text to score, apart from all that the meshes and the controls have seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...runtime.errors import HdccError
from .. import sharding
from ..hosts import Host
from ..text.corpus import Article, corpus_digest, leave_out
from ..text.passages import Passages, draw_passages, write_articles
from .entries import Given, Means, mean_updates
from .protocol import Protocol

SCORED_TEXT_SEED = 1 << 32
"""Added to the seed of text written for scoring, so that a fit with that seed wrote other text."""
MEAN_TOKENS = 64
MEAN_PASSAGES = 128
WRITTEN_MEAN_PASSAGES = 16


@dataclass(frozen=True)
class Texts:
    scored: list[Article] | None
    """None: the model writes it."""
    training: list[Article] | None
    excluded: set[str]


def scored_passages(
    host: Host, texts: Texts, meshes: Sequence[Given], protocol: Protocol
) -> tuple[Passages, dict[str, Any]]:
    """The passages, and the report's account of where they came from."""
    articles = texts.scored
    if articles is None:
        seed = protocol.seed + SCORED_TEXT_SEED
        articles = sharding.led(
            partial(write_articles, host, protocol.passages, protocol.tokens, seed)
        )
    reasons = {
        "fitted": {sha for mesh in meshes for sha in mesh.articles},
        "excluded": texts.excluded,
    }
    training = {article.sha256 for article in texts.training or ()}
    usable, left_out = articles, {}
    for reason, hashes in ({} if protocol.allow_seen else reasons).items():
        before, usable = usable, leave_out(usable, hashes)
        left_out[reason] = len(before) - len(usable)
    if not usable:
        raise HdccError(
            f"all {len(articles)} articles were fitted on or excluded: give other text, "
            "or --allow-seen for a result that is not held out"
        )
    before, usable = usable, leave_out(usable, training)
    left_out["training"] = len(before) - len(usable)
    if not usable:
        raise HdccError("all of the text is in --train-text too: give separate texts")

    passages = draw_passages(host, usable, protocol.passages, protocol.tokens, protocol.seed)
    drawn, seen = set(passages.articles), set().union(*reasons.values())
    reused = sum(article.sha256 in drawn and article.is_among(seen) for article in usable)
    unchecked = [mesh.label for mesh in meshes if "articles" not in mesh.fitting]
    return passages, {
        "written_by_model": texts.scored is None,
        "sha256": corpus_digest(articles),
        "articles": len(articles),
        "left_out": dict.fromkeys(reasons, 0) | left_out,
        "reused": reused,
        "unchecked": unchecked,
        "held_out": False if reused else None if unchecked else True,
        "passages": len(passages),
        "groups": len(set(passages.groups.tolist())),
        "manifest": passages.articles,
    }


def training_means(
    host: Host, texts: Texts, meshes: Sequence[Given], protocol: Protocol
) -> tuple[Means, dict[str, Any]]:
    """Each window's mean update, and its source. The scored text is never one."""
    recorded = {mesh.window: mesh.mean_update() for mesh in meshes}
    means = {w: mean for w, mean in recorded.items() if mean is not None and not texts.training}
    sources = dict.fromkeys(means, "provenance")
    manifest: list[str] = []
    if lacking := [window for window in recorded if window not in means]:
        tokens = min(protocol.tokens, MEAN_TOKENS)
        articles = texts.training or write_articles(
            host, WRITTEN_MEAN_PASSAGES, tokens, protocol.seed
        )
        passages = draw_passages(host, articles, MEAN_PASSAGES, tokens, protocol.seed)
        means |= mean_updates(host, passages, lacking)
        sources |= dict.fromkeys(lacking, "training text" if texts.training else "written text")
        manifest = passages.articles
    account = {"sources": [sources[window] for window in recorded], "manifest": manifest}
    return {window: means[window] for window in recorded}, account
