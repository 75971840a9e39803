"""Arguments as `<parameter=key>` elements. A value is bare text, and its schema gives its type."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from .definitions import Schema
from .reader import Reader, Waits

OPEN, CLOSE, END = "<parameter=", "</parameter>", "</function>"
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Qwen's templates write values with Python's `str`, so its models do too."""
JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
ANNOTATIONS = {"title", "description", "default", "examples"}
MAX_ALTERNATIVES = 64


def read_parameters(reader: Reader, schema: Schema, exact: bool) -> Waits[dict[str, Any] | None]:
    """The arguments, or None if `</function>` does not follow them.

    `exact` says that a grammar wrote them, so that no closing tag is missing.
    """
    arguments = {}
    while (yield from reader.take(OPEN)):
        key = yield from reader.take_while(lambda character: character not in "<>\n")
        if not (yield from reader.take(">")):
            return None
        text = yield from _read_value(reader, exact)
        arguments[key] = _typed(text, alternatives(schema, key))
        yield from reader.take_space()
    return arguments if (yield from reader.sees(END)) else None


def _read_value(reader: Reader, exact: bool) -> Waits[str]:
    """Nothing in a value is escaped, so a tag ends it only where the call can go on from there."""
    start = reader.position
    while (yield from reader.peek()):
        end = reader.position
        if exact:
            ended = end > start and (yield from reader.take(f"\n{CLOSE}"))
        elif (yield from reader.take(f"\n{CLOSE}")) or (yield from reader.take(CLOSE)):
            yield from reader.take_space()
            ended = yield from reader.sees_any([OPEN, END])
        else:
            ended = yield from reader.sees_any([f"\n{OPEN}", f"\n{END}"])
        if ended:
            return "".join(reader.characters[start:end]).removeprefix("\n")
        reader.position = end + 1
    return reader.since(start)


def alternatives(schema: Schema, key: str) -> list[Schema]:
    """The schemas of which the argument `key` must meet one, with references followed."""
    waiting, found = [schema.get("properties", {}).get(key)], []
    for visits, part in enumerate(waiting):
        if not isinstance(part, Mapping) or visits == MAX_ALTERNATIVES:
            return [{}]
        inner = part.get("anyOf") or part.get("oneOf")
        if "$ref" in part and part.keys() <= {"$ref", *ANNOTATIONS}:
            waiting.append(_referred(schema, str(part["$ref"])))
        elif isinstance(inner, list) and len(part.keys() - ANNOTATIONS) == 1:
            waiting += inner
        else:
            found.append(part)
    return found


def _referred(schema: Any, reference: str) -> Any:
    for step in reference.split("/")[1:]:
        schema = schema.get(step) if isinstance(schema, Mapping) else None
    return schema


def _types(choices: list[Schema]) -> Iterator[str]:
    for choice in choices:
        if isinstance(named := choice.get("type"), str | list):
            yield from map(str, [named] if isinstance(named, str) else named)
        else:
            yield from set().union(*JSON_TYPES.values())


def is_free_text(choices: list[Schema]) -> bool:
    """Whether any string will do, and nothing else but perhaps null."""
    plain = all(choice.keys() <= {"type", *ANNOTATIONS} for choice in choices)
    return plain and set(_types(choices)) - {"null"} == {"string"}


def listed_strings(choices: list[Schema]) -> list[str]:
    """The strings that the schemas list, if they allow nothing else."""
    listed: list[Any] = []
    for choice in choices:
        values = choice.get("enum")
        if not isinstance(values, list) or not choice.keys() <= {"type", "enum", *ANNOTATIONS}:
            return []
        listed += values
    return listed if all(isinstance(value, str) for value in listed) else []


def _typed(text: str, choices: list[Schema]) -> Any:
    allowed = set(_types(choices))
    if text in listed_strings(choices):
        return text
    if is_free_text(choices):
        return None if "null" in allowed and text in ("null", "None") else text
    try:
        value = json.loads(PYTHON_WORDS.get(text.strip(), text), strict=False)
    except (ValueError, RecursionError):
        return text
    return value if JSON_TYPES[type(value)] & allowed or "string" not in allowed else text
