"""Parses a reply that comes in pieces, and gathers the events as a client would."""

from typing import NamedTuple

from hdcc.runtime.generation.tools import CallStart, Content, Reasoning, ReplyParser
from hdcc.runtime.generation.tools.formats import CALL_FORMATS

FORMATS = {row.name: row for row in CALL_FORMATS}
INLINE = [name for name, row in FORMATS.items() if not row.answer]
"""The formats in which calls lie among the content."""


class Reply(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple = ()
    """Each is a name and the text of its arguments."""


def parsed(shape, pieces):
    parser = ReplyParser(shape)
    events = [event for piece in pieces for event in parser.push(piece)] + parser.finish()
    content, reasoning, calls = "", "", []
    for event in events:
        if isinstance(event, Content):
            content += event.text
        elif isinstance(event, Reasoning):
            reasoning += event.text
        elif isinstance(event, CallStart):
            assert event.index == len(calls)
            calls.append([event.name, ""])
        else:
            calls[event.index][1] += event.text
    return Reply(content, reasoning, tuple(map(tuple, calls)))


def cut(text, rng):
    """`text` in pieces of random lengths."""
    ends = sorted(rng.randrange(len(text) + 1) for _ in range(len(text) // 4))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


def tool(name, properties=None, strict=False, **schema):
    parameters = {"type": "object", "properties": properties or {}, **schema}
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def template_of(name, mentions="", opening=""):
    """A chat template that has the sign of a format, and shows all that it is given as JSON."""
    comment = f"{{# {FORMATS[name].sign} {mentions} tool_calls #}}"
    return comment + "{{ {'tools': tools, 'messages': messages} | tojson }}" + opening
