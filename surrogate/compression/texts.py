"""Setting the held-out articles apart, before anything is fitted or chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ..fitting import Source
from ..text.corpus import Article, leave_out, split_articles

HELD_OUT_SHARE = 0.15


@dataclass(frozen=True)
class Texts:
    fitting: Source
    held_out: list[Article] | None
    """None: the model writes them, from a seed that no fit uses."""

    @classmethod
    def read(
        cls,
        text: PathLike | None,
        held_out: PathLike | None,
        exclude: Sequence[PathLike],
        seed: int,
    ) -> Self:
        source = Source.read(text, exclude)
        held = Source.read(held_out, exclude).articles if held_out else None
        if source.articles is None:
            return cls(source, held)
        if held is None:
            # A third set is asked for so that too little text is refused with the true need.
            held = split_articles(source.articles, [HELD_OUT_SHARE, 0], seed)[1]
        rest = leave_out(source.articles, {article.sha256 for article in held})
        if not rest:
            raise HdccError(
                "all of --text is in --held-out too: give separate texts, or --text alone"
            )
        return cls(Source(rest, source.left_out), held)
