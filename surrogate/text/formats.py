"""Which format each file has, and the articles that a whole path comes to."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from ...runtime.errors import HdccError
from . import tables
from .corpus import Article, Corpus, sections_of
from .files import File, NotText, decode, files_in
from .records import KNOWN_COLUMNS, articles_in, columns_of, listing, records_in, tidied

JSON = (".json", ".jsonl", ".ndjson")
DELIMITED = (".csv", ".tsv", ".tab")
OTHER_TABLES = (".arrow", ".feather", ".xls", ".xlsx", ".ods")
FEW_ARTICLES = 8
"""If there are fewer articles, each is cut into sections, so that sets can be kept apart."""

_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:')


class Reading:
    """The reading of one path."""

    def __init__(self, path: Path, column: str | None) -> None:
        self._path, self._column = path, column and tables.column_key(column)
        self._left_out: Counter[str] = Counter()
        self._passed_over: list[str] = []
        self._encodings: set[str] = set()
        self.columns: dict[str, None] = {}
        """The column names of every table that has been read so far, in order."""

    @property
    def has_column(self) -> bool:
        return self._column in self.columns

    def corpus(self) -> Corpus:
        found: list[Article] = []
        for file in files_in(self._path, self._left_out):
            try:
                found += self._articles(file)
            except NotText as error:
                if file.alone:
                    raise
                self._left_out["files with no text"] += 1
                self._passed_over.append(str(error))
        articles = self._distinct(found)
        if len(articles) < FEW_ARTICLES:
            cut = ([whole] if whole.messages else sections_of(whole) for whole in articles)
            articles = self._distinct([section for sections in cut for section in sections])
        if not articles:
            cause = "".join(f": {reason}" for reason in self._passed_over[:1])
            raise HdccError(f"there is no text in {self._path}{cause}")
        return Corpus(articles, dict(+self._left_out))

    def remarks(self) -> list[str]:
        """What the user should know of how the path was read."""
        counts = ", ".join(f"{what}: {count:,}" for what, count in (+self._left_out).items())
        guessed = sorted(e for e in self._encodings if not e.lower().startswith(("utf", "ascii")))
        return [
            *([f"Read {self._path} as {' and '.join(guessed)}."] if guessed else []),
            *([f"Left out of {self._path}: {counts}."] if counts else []),
            *(f"  {reason}" for reason in self._passed_over[:3]),
        ]

    def _distinct(self, articles: list[Article]) -> list[Article]:
        distinct = {article.sha256: article for article in articles}
        self._left_out["repeated articles"] += len(articles) - len(distinct)
        return list(distinct.values())

    def _articles(self, file: File) -> list[Article]:
        if file.suffix in OTHER_TABLES:
            raise NotText(f"{file.name} is a kind of table that hdcc cannot read: save it as CSV")
        if file.suffix == ".parquet" or file.data[:4] == file.data[-4:] == b"PAR1":
            return self._of_values(file, tables.parquet_records(file))
        text, encoding = decode(file)
        self._encodings.add(encoding)
        if file.suffix in JSON or _JSON_START.match(text):
            return self._of_values(file, tables.json_values(file.name, text))
        spreadsheet = file.suffix in (".txt", "") and tables.has_tab_columns(file.name, text)
        if spreadsheet or (file.suffix in DELIMITED and text.strip()):
            known = [self._column or "text", *KNOWN_COLUMNS]
            records = tables.delimited_records(file.name, text, known, self._left_out)
            return self._of_values(file, records)
        if not (prose := tidied(text)):
            raise NotText(f"there is no text in {file.name}")
        return [Article(Path(file.name).name, prose)]

    def _of_values(self, file: File, values: list[Any]) -> list[Article]:
        records = records_in(values)
        columns = columns_of(records)
        self.columns |= dict.fromkeys(columns)
        column = self._column if self._column in columns else None
        try:
            return articles_in(file.name, records, column, self._left_out)
        except HdccError as error:
            lacking = lacking_column(self._column, columns) if self._column and not column else None
            if not file.alone and (lacking or len(records) == 1):  # such as a file of settings
                raise NotText(str(error)) from None
            raise lacking or error from None


def lacking_column(column: str, columns: list[str]) -> HdccError:
    choice = f"choose from {listing(columns)}" if columns else "it is for tables and JSON"
    return HdccError(f"--column {column} names no column of the text: {choice}")
