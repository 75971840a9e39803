"""The llguidance grammar of a reply that may hold reasoning, tool calls and a constrained answer.

It is a Lark grammar for the markers, which refers to one grammar of its own for each JSON schema.
A marker that is a special token is written as that token's id. Any other is written as text.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import InputError
from ..constraints import MAX_GRAMMAR_SIZE, grammar_of
from .definitions import COMPOSING_KEYWORDS, Schema, Tool
from .formats import Maybe, Parts, ReasoningFormat, Slot
from .parameters import CLOSE, OPEN, alternatives, is_free_text, listed_strings
from .parser import BODY_ENDS
from .reply import ReplyShape

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{1,2}/?"
MARKER = re.compile(r"(<\|\w+\|>)")


def reply_grammar(shape: ReplyShape, special_token: Callable[[str], int | None]) -> str | None:
    """None if the reply is free. `special_token` gives a marker's id, if it is a special token."""
    if not shape.is_constrained or not (shape.tools or shape.reasoning or shape.calls.answer):
        return shape.answer
    return _Builder(shape, special_token).build()


class _Builder:
    def __init__(self, shape: ReplyShape, special_token: Callable[[str], int | None]) -> None:
        self._shape, self._special_token = shape, special_token
        self._rules: dict[str, str] = {}
        """Their names, by their bodies."""
        self._subgrammars: dict[str, str] = {}
        """Their names, by their texts."""
        self._grammars: list[dict[str, Any]] = []
        self._size = 0

    def build(self) -> str:
        start = self._reply()
        rules = [f"{name}: {body}" for body, name in self._rules.items()]
        lark = "\n".join([f"start: {start}", *rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._grammars]})

    def _rule(self, body: str, options: str = "", terminal: bool = False) -> str:
        name = f"{'TEXT' if terminal else 'rule'}_{len(self._rules)}{options}"
        return self._rules.setdefault(body, name).removesuffix(options)

    def _subgrammar(self, grammar: str) -> str:
        if grammar not in self._subgrammars:
            self._size += len(grammar)
            if self._size > MAX_GRAMMAR_SIZE:
                raise InputError(f"the schemas have over {MAX_GRAMMAR_SIZE:,} characters in all")
            name = self._subgrammars[grammar] = f"subgrammar_{len(self._subgrammars)}"
            first, *referred_to = _definitions(grammar)
            self._grammars += [first | {"name": name}, *referred_to]
        return self._rule(f"@{self._subgrammars[grammar]}")

    def _marker(self, text: str) -> str:
        """A text may be several markers, with words between them."""
        tokens = {own: self._special_token(own) for own in MARKER.split(text)}
        pieces = filter(None, MARKER.split(text))
        return " ".join(_quoted(p) if tokens[p] is None else f"<[{tokens[p]}]>" for p in pieces)

    def _text(self, without: Sequence[str], not_starting: Sequence[str]) -> str:
        """A terminal for text that holds none of some markers, and begins with none of others."""
        conditions = [ANY_TEXT]
        conditions += [f"~({ANY_TEXT} {_quoted(text)} {ANY_TEXT})" for text in without]
        conditions += [rf"~(/\s*/ {_quoted(text)} {ANY_TEXT})" for text in not_starting]
        return self._rule(" & ".join(conditions), terminal=True)

    def _through(self, marker: str, text: str) -> str:
        """`text` and then `marker`, which `text` must not hold."""
        if self._special_token(marker) is not None:
            return f"{text}? {self._marker(marker)}"
        # The lexer never backs up, so the text and the marker that ends it are one lexeme.
        return self._rule(f"{text} {_quoted(marker)}", "[lazy]")

    def _reply(self) -> str:
        shape = self._shape
        choices, header = [], self._marker(shape.calls.answer)
        if shape.answer is not None and not shape.forced:
            choices.append(f"{header} {self._subgrammar(shape.answer)}")
        if shape.tools:
            choices.append(self._calls(skip_opener=False))
        if shape.answer is None and not shape.forced:
            any_answer = [f"{header} {self._text(BODY_ENDS, [])}?"] if header else []
            choices += any_answer or self._free_content()
        reply = self._rule(" | ".join(choices))
        if shape.reasoning is None:
            return reply
        reasoned = f"{self._reasoning(shape.reasoning)} {reply}"
        if shape.reasoning_is_open:
            return reasoned
        return f"{self._marker(shape.reasoning.begin)} {reasoned} | {reply}"

    def _reasoning(self, reasoning: ReasoningFormat) -> str:
        text, budget = self._text([reasoning.end], []), self._shape.reasoning_budget
        if budget is not None:
            if self._special_token(reasoning.end) is None:
                raise InputError(f"reasoning has no budget where {reasoning.end} is not one token")
            text = self._rule(text, f"[max_tokens={budget}]")
        then = self._marker(reasoning.then) or r"/\n{1,2}/?"
        return f"{self._through(reasoning.end, text)} {then}"

    def _free_content(self) -> list[str]:
        """Any text, which may go on to calls. Whatever the parser would take for a call is one."""
        shape = self._shape
        openers = shape.calls.openers if shape.tools else []
        markers = [opener for opener in openers if opener != "{"]
        at_start = [opener for opener in openers if opener == "{"]
        text = self._text(markers, at_start + ([shape.reasoning.begin] if shape.reasoning else []))
        if not markers:
            return [f"{text}?"]
        return [f"{text}?", f"{self._through(markers[0], text)} {self._calls(skip_opener=True)}"]

    def _calls(self, skip_opener: bool) -> str:
        shape, form = self._shape, self._shape.calls
        begin, first = form.begin, form.spelled_call
        if skip_opener:
            begin, first = (_past_opener(begin), first) if begin else (begin, _past_opener(first))
        calls = f"{self._parts(begin)} {self._call(first)}"
        if shape.parallel and form.parallel:
            calls += f" ({self._parts(form.between)} {self._call(form.spelled_call)})*"
        return self._rule(f"{calls} {self._parts(form.end)}")

    def _call(self, parts: Parts) -> str:
        """The markers before the name are shared, and the rest is written for each tool."""
        name = parts.index(Slot.NAME)
        each = [self._parts(parts[name:], tool) for tool in self._shape.tools.values()]
        return f"{self._parts(parts[:name])} {self._rule(' | '.join(each))}"

    def _parts(self, parts: Parts, tool: Tool | None = None) -> str:
        written = []
        for part in parts:
            if isinstance(part, Maybe):
                written.append(f"({self._parts(part.parts, tool)})?")
            elif isinstance(part, str):
                written.append(SPACE if part.isspace() else self._marker(part))
            else:
                assert tool is not None
                written.append(self._slot(part, tool))
        return " ".join(written)

    def _slot(self, slot: Slot, tool: Tool) -> str:
        if slot is Slot.NAME:
            return _quoted(tool.name)
        if slot is Slot.ID:
            return "/[A-Za-z0-9]{9}/"
        checked = self._shape.forced or tool.strict
        if slot is Slot.ARGUMENTS:
            return self._json(tool.arguments_schema() if checked else {"type": "object"})
        if not checked:
            return rf'({_quoted(OPEN)} /[^<>\n]+/ ">\n" {self._free_value()})*'
        return self._parameters(tool)

    def _json(self, schema: Schema) -> str:
        return self._subgrammar(grammar_of(schema=dict(schema)))

    def _free_value(self) -> str:
        close = f"\n{CLOSE}"
        return rf'{self._through(close, self._text([close], []))} "\n"'

    def _parameters(self, tool: Tool) -> str:
        schema = tool.arguments_schema()
        if composing := sorted(COMPOSING_KEYWORDS & schema.keys()):
            raise InputError(
                f"this model writes arguments one by one, so the parameters of {tool.name} must"
                f" list them under properties, without {composing[0]}"
            )
        written = []
        for key in schema.get("properties", {}):
            if re.search("[<>\n]", key):
                raise InputError(f"this model cannot write the parameter {key!r} of {tool.name}")
            element = _quoted(f"{OPEN}{key}>\n") + " " + self._value(schema, key)
            written.append(element if key in schema.get("required", ()) else f"({element})?")
        return " ".join(written)

    def _value(self, schema: Schema, key: str) -> str:
        """Plain and listed strings are bare text, as the models write them. The rest is JSON."""
        choices, close = alternatives(schema, key), f"\n{CLOSE}\n"
        if is_free_text(choices):
            return self._free_value()
        if listed := listed_strings(choices):
            return f"({' | '.join(_quoted(value + close) for value in listed)})"
        return f"{self._json(_property_schema(schema, key))} {_quoted(close)}"


def _past_opener(parts: Parts) -> Parts:
    first = parts[0].parts if isinstance(parts[0], Maybe) else parts[:1]
    return first[1:] + parts[1:]


def _definitions(grammar: str) -> list[dict[str, Any]]:
    """The entries of a grammar in llguidance's own form, which is JSON, or one for Lark."""
    if not grammar.lstrip().startswith("{"):
        return [{"lark_grammar": grammar}]
    try:
        first, *rest = map(dict, json.loads(grammar)["grammars"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError('a grammar in JSON must list its definitions under "grammars"') from None
    return [first, *rest]


def _property_schema(schema: Schema, key: str) -> Schema:
    """The schema of one property, in which references to the rest of `schema` still hold."""
    text = json.dumps(schema["properties"][key])
    if '"$ref"' not in text:
        return {"allOf": [json.loads(text)]}
    whole = json.loads(json.dumps(schema).replace('"$ref": "#', '"$ref": "#/$defs/whole'))
    return {"allOf": [whole["properties"][key]], "$defs": {"whole": whole}}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
