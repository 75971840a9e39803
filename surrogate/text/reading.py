"""Reading the user's text. The libraries that do it load on first use."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ..notes import note
from .corpus import SHORT_HASH, Article, Corpus

_HASH = re.compile(rf'\b[0-9a-f]{{64}}\b|(?<=")[0-9a-f]{{{SHORT_HASH}}}(?=")')


def read_corpus(path: PathLike, column: str | None = None) -> Corpus:
    """The text of a file, a folder or an archive. docs/guide/compressing.md has the formats."""
    (corpus,) = read_corpora([path], column)
    assert corpus
    return corpus


def read_articles(path: PathLike, column: str | None = None) -> list[Article]:
    return read_corpus(path, column).articles


def read_corpora(
    paths: Sequence[PathLike | None], column: str | None = None
) -> list[Corpus | None]:
    """A corpus for each path that is given. `column` is the text of each table that has it."""
    if column is None and not any(paths):
        return [None] * len(paths)
    from .formats import Reading, lacking_column

    readings = [None if path is None else Reading(Path(path), column) for path in paths]
    corpora = [reading.corpus() if reading else None for reading in readings]
    made = [reading for reading in readings if reading]
    if column is not None and not any(reading.has_column for reading in made):
        raise lacking_column(column, list({c: None for each in made for c in each.columns}))
    for reading in made:
        for remark in reading.remarks():
            note(remark)
    return corpora


def read_manifest(path: PathLike) -> set[str]:
    """The article hashes in a report, or in any text file that lists them."""
    from .files import File, decode

    text, _ = decode(File(str(path), "", Path(path).read_bytes(), alone=True))
    if not (hashes := set(_HASH.findall(text.lower()))):
        raise HdccError(f"{path} lists no article hashes: give the --json report of an earlier run")
    return hashes
