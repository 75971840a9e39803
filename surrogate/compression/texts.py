"""Setting the held-out articles apart, before anything is fitted or chosen."""

from dataclasses import dataclass, replace
from functools import partial

from ...runtime.errors import HdccError
from ..fitting import Source
from ..hosts import ModelTokenizer
from ..notes import note
from ..text.corpus import Corpus, leave_out, split_articles
from ..text.overlap import apart_from
from ..text.passages import draw_passages, fills

HELD_OUT_SHARE = 0.15
SHARED = "articles that share text with the held-out ones"


@dataclass(frozen=True)
class Texts:
    fitting: Source
    held_out: Corpus | None
    """The articles to score, or None if the model writes them from a seed that no fit uses."""

    @classmethod
    def apart(
        cls, host: ModelTokenizer, text: Source, held_out: Source, tokens: int, seed: int
    ) -> "Texts":
        """With no `held_out` articles, some of `text`'s take their place."""
        articles, held = text.articles, held_out.articles
        if articles and held is None:
            # A third set is asked for so that too little text is refused with the true need.
            usable = partial(fills, host, tokens)
            held = split_articles(articles, [HELD_OUT_SHARE, 0], seed, usable)[1]
            articles = leave_out(articles, {article.sha256 for article in held})
        if held:
            draw_passages(host, held, 1, tokens, seed)  # refused now, and not after the work
        scored = Corpus(held, held_out.unread) if held else None
        if not (articles and held):
            return cls(text, scored)
        if not (rest := apart_from(articles, held)):
            if held_out.articles:
                raise HdccError(
                    "all of --text is in --held-out too: give separate texts, or --text alone"
                )
            raise HdccError(
                "every article of --text repeats those that were set apart for the score: "
                "give more varied text"
            )
        shared = {SHARED: len(articles) - len(rest)} if len(rest) < len(articles) else {}
        if shared:
            note(f"Left out of the fit: {SHARED}: {shared[SHARED]:,}.")
        return cls(replace(text, articles=rest, unread=text.unread | shared), scored)
