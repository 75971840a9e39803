"""From records to articles: which column is the text, and which records are chats."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from ...runtime.errors import HdccError
from .corpus import Article, Message
from .files import NotText
from .tables import column_key

CHAT_COLUMNS = ("messages", "conversations", "conversation")
QUESTIONS, ANSWERS = ("instruction", "prompt"), ("output", "response", "completion")
KNOWN_COLUMNS = ("text", "content", *CHAT_COLUMNS, *QUESTIONS)
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
SHORTEST_CANDIDATE = 20
"""A column whose cells have fewer characters on average is a label, if another has more."""

Record = dict[str, Any]
_NO_PROSE = re.compile(r"\w+://\S+|[\d\W_TZ]*|[0-9a-f-]{16,}")
"""Addresses, numbers, dates and hashes."""


def records_in(values: list[Any]) -> list[Record]:
    """The records among JSON values or rows, with the keys that `column_key` gives."""
    records = list(_opened(values))
    if len(records) != 1 or not isinstance(values[0], dict):
        return records
    if rows := _from_columns(records[0]):
        return rows
    lists = [cell for cell in records[0].values() if isinstance(cell, list)]  # {"data": [...]}
    return records if _usual(records[0]) else list(_opened(lists)) or records


def articles_in(
    name: str, records: list[Record], column: str | None, left_out: Counter[str]
) -> list[Article]:
    """Records that share a title are the paragraphs of one article."""
    found = [] if column else [_usual(record) for record in records]
    if not any(found):
        column = column or _only_candidate(name, records)
        found = [_of_cell(record, record.get(column)) for record in records]
    titled: dict[str | int, list[Article]] = {}
    for index, article in enumerate(found):
        if article:
            titled.setdefault(article.title or index, []).append(article)
        else:
            left_out["records with no text"] += 1
    articles = []
    for same in titled.values():
        paragraphs = [text for text, _ in groupby(article.text for article in same)]
        left_out["repeated records"] += len(same) - len(paragraphs)
        articles.append(Article(same[0].title, "\n\n".join(paragraphs), None, same[0].messages))
    return articles


def columns_of(records: list[Record]) -> list[str]:
    return list(dict.fromkeys(key for record in records for key in record))


def listing(columns: list[str]) -> str:
    return ", ".join(json.dumps(column[:40], ensure_ascii=False) for column in columns[:20])


def tidied(text: str) -> str:
    whole = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
    return unicodedata.normalize("NFC", whole.replace("\r\n", "\n")).strip()


def _opened(values: list[Any]) -> Iterator[Record]:
    waiting = values[::-1]
    while waiting:
        if _messages(value := waiting.pop()):
            yield {"messages": value}
        elif isinstance(value, list):
            waiting += value[::-1]
        elif isinstance(value, dict):
            yield {column_key(key): cell for key, cell in value.items()}
        else:
            yield {"text": value}


def _from_columns(table: Record) -> list[Record]:
    """The rows of a table that was saved by columns: as lists, or by row number as pandas does."""
    columns = []
    for column in table.values():
        numbered = isinstance(column, dict) and all(key.isdigit() for key in column)
        cells = list(column.values()) if numbered else column
        if not isinstance(cells, list) or any(isinstance(cell, dict) for cell in cells):
            return []
        columns.append(cells)
    if len(set(map(len, columns))) > 1:
        return []
    return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]


def _usual(record: Record) -> Article | None:
    """A record in one of the forms that need no `--column`."""
    for key in CHAT_COLUMNS:
        if chat := _chat(record.get(key)):
            return chat
    if "instruction" in record and (chat := _exchange(record)):
        return chat
    if isinstance(paragraphs := record.get("paragraphs"), list) and "text" not in record:
        return _of_cell(
            record, [p.get("context") if isinstance(p, dict) else p for p in paragraphs]
        )
    return _of_cell(record, record.get("text")) or _exchange(record)


def _of_cell(record: Record, cell: Any) -> Article | None:
    if chat := _chat(cell):
        return chat
    text = _text(cell, "\n\n")
    return Article(str(record.get("title") or ""), text) if text else None


def _text(cell: Any, between: str = "\n") -> str:
    """A string, a list of strings, or the list of parts that a message may have."""
    parts = cell if isinstance(cell, list) else [cell]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return tidied(between.join(text for text in texts if isinstance(text, str)))


def _exchange(record: Record) -> Article | None:
    """One question and its answer, as Alpaca and its like have them."""
    question, answer, material, system = (
        next(filter(None, (_text(record.get(key)) for key in keys)), "")
        for keys in (QUESTIONS, ANSWERS, ("input", "context"), ("system",))
    )
    if not (question and answer):
        return None
    turns = {"system": system, "user": f"{question}\n\n{material}".strip(), "assistant": answer}
    return Article.of_chat({"role": role, "content": text} for role, text in turns.items() if text)


def _chat(cell: Any) -> Article | None:
    if isinstance(cell, str) and cell.startswith("["):  # a table's cell holds its chat as JSON
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    chat = Article.of_chat(_messages(cell))
    return chat if chat.text else None


def _messages(cell: Any) -> list[Message]:
    """The messages of a list with "role" and "content", or with ShareGPT's "from" and "value"."""
    messages: list[Any] = []
    for turn in cell if isinstance(cell, list) else ():
        match turn:
            case {"role": str(role), **rest} if "content" in rest or "tool_calls" in rest:
                content = rest.get("content")
            case {"from": str(role), "value": content, **rest}:
                pass
            case _:
                return []
        role, others = role.strip().casefold(), {k: v for k, v in rest.items() if v is not None}
        messages.append(others | {"role": ROLES.get(role, role), "content": _text(content)})
    return messages


def _only_candidate(name: str, records: list[Record]) -> str:
    cells, characters = Counter[str](), Counter[str]()
    for record in records:
        for key, cell in record.items():
            article = _of_cell(record, cell)
            if article and not _NO_PROSE.fullmatch(article.text):
                cells[key] += 1
                characters[key] += len(article.text)
    textual = [key for key in cells if key not in ("title", "id")]
    candidates = [key for key in textual if characters[key] >= SHORTEST_CANDIDATE * cells[key]]
    if len(candidates := candidates or textual) > 1:
        raise HdccError(
            f"{name} has several columns that could be the text: {listing(candidates)}. "
            "Choose one with --column"
        )
    if not candidates:
        others = f": its columns are {listing(columns_of(records))}" if any(records) else ""
        raise NotText(f"there is no text in {name}{others}")
    return candidates[0]
