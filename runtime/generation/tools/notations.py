"""Arguments that are written almost as JSON: in Gemma's notation, or as in a call in Python."""

import ast
import json
from typing import Any

from .reader import Reader, Waits

QUOTE = '<|"|>'
"""Gemma puts this around a string, and escapes nothing inside."""
JSON_WORDS = {"true": True, "false": False, "null": None}


def read_fields(reader: Reader) -> Waits[str]:
    """The JSON for an object in Gemma's notation, whose keys are bare. It may be malformed."""
    pieces: list[str] = []
    depth = 0
    if not (yield from reader.sees("{")):
        return ""
    while character := (yield from reader.peek()):
        if (yield from reader.take(QUOTE)):
            pieces.append(json.dumps((yield from reader.take_until([QUOTE]))))
            yield from reader.take(QUOTE)
        elif character in "{}[],:" or character.isspace():
            reader.position += 1
            pieces.append(character)
            if not (depth := depth + (character == "{") - (character == "}")):
                break
        elif word := (yield from reader.take_while(lambda own: own not in "{}[],:<")):
            is_key = yield from reader.sees(":")
            pieces.append(json.dumps(word.strip().strip('"')) if is_key else word)
        else:
            break
    return "".join(pieces)


def read_keywords(reader: Reader) -> Waits[dict[str, Any] | None]:
    """The arguments in `(key=value, ...)`, or None unless each is a named literal."""
    start, quote = reader.position, ""
    if not (yield from reader.take("(")):
        return None
    depth = 1
    while depth and (character := (yield from reader.peek())):
        reader.position += 1
        if not quote:
            quote = character if character in "'\"" else ""
            depth += (character == "(") - (character == ")")
        elif character == quote:
            quote = ""
        elif character == "\\" and (yield from reader.peek()):
            reader.position += 1
    try:
        call = _WithJsonWords().visit(ast.parse(f"f{reader.since(start)}", mode="eval")).body
        named = {own.arg: ast.literal_eval(own.value) for own in call.keywords if own.arg}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        return None
    return named if len(named) == len(call.args) + len(call.keywords) else None


class _WithJsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_WORDS[node.id]) if node.id in JSON_WORDS else node
