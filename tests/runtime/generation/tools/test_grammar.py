"""Whatever a grammar lets a model write, the parser reads back as a valid reply."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from hdcc.runtime import Chat
from hdcc.runtime.errors import InputError
from hdcc.runtime.generation.constraints import Constraint, compiled
from hdcc.runtime.generation.tools import CallArguments, CallStart, prepare_turn

from .replies import FORMATS, INLINE, cut, parsed, template_of, tool

ASK = [{"role": "user", "content": "Go."}]
PROPERTIES = {
    "text": {"type": "string", "description": "Anything."},
    "unit": {"type": "string", "enum": ["c", "cm", "12"]},
    "count": {"type": "integer", "minimum": 1, "maximum": 40},
    "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "place": {"$ref": "#/$defs/place"},
    "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
}
PLACE = {"type": "object", "properties": {"x": {"const": 1}}, "additionalProperties": False}
SCHEMA = {"required": ["text", "count", "place"], "$defs": {"place": PLACE}}
TOOLS = [tool("get", PROPERTIES, **SCHEMA), tool("get_time")]
STRICT_TOOLS = [tool("get", PROPERTIES, strict=True, **SCHEMA), tool("get_time", strict=True)]
ANSWER = {"type": "object", "properties": {"a": {"type": "string"}}, "additionalProperties": False}
# A random writer seldom spells a marker, so it is offered these whole.
PHRASES = ['"', "}", "\n", "\n</parameter>\n", "</think>", "<think>", "<function=", "</s>", "</s>"]

everywhere = pytest.mark.parametrize(
    "name, marker_tokens", [(name, tokens) for name in INLINE for tokens in (False, True)]
)


def is_allowed(constraint, token):
    return constraint.mask()[token // 32] >> token % 32 & 1


def start(model, turn):
    return Constraint(compiled(model, turn.grammar), model.vocabulary)


def accepts(model, turn, text):
    constraint = start(model, turn)
    for token in model.text.encode(text + "</s>", with_start=False):
        if not is_allowed(constraint, token):
            return False
        constraint.take(token)
    return True


def random_reply(model, turn, rng):
    constraint, written, wanted = start(model, turn), [], []
    own = turn.shape.calls.openers + ["<|end|>"] * bool(turn.shape.calls.answer)
    phrases = [model.text.encode(p, False) for p in PHRASES + own]
    while True:
        if not wanted and rng.random() < 0.6:
            wanted = list(rng.choice(phrases))
        token = wanted.pop(0) if wanted else None
        if token is None or not is_allowed(constraint, token):
            bits = np.unpackbits(constraint.mask().view(np.uint8), bitorder="little")
            token, wanted = rng.choice(np.flatnonzero(bits).tolist()), []
        if token in model.text.stop_tokens:
            return model.decode(written)
        written.append(token)
        constraint.take(token)


def random_replies(model, turn, count=12):
    rng = random.Random(0)
    for _ in range(count):
        text = random_reply(model, turn, rng)
        reply = parsed(turn.shape, [text])
        assert reply == parsed(turn.shape, cut(text, rng))
        for name, arguments in reply.calls:
            arguments = json.loads(arguments)
            if turn.shape.forced or turn.shape.tools[name].strict:
                schema = turn.shape.tools[name].parameters
                jsonschema.validate(arguments, schema)
                assert list(arguments) == [key for key in schema["properties"] if key in arguments]
        yield reply


@everywhere
def test_a_required_call_is_valid(chat_model, name, marker_tokens):
    model = chat_model(template_of(name, "<think>"), marker_tokens)
    replies = list(random_replies(model, prepare_turn(model, ASK, TOOLS, "required")))
    assert all(reply.calls and not reply.content for reply in replies)
    assert {name for reply in replies for name, _ in reply.calls} == {"get", "get_time"}


@everywhere
def test_a_named_tool_is_called_once_after_the_reasoning(chat_model, name, marker_tokens):
    model = chat_model(template_of(name, opening="<think>\n"), marker_tokens)
    replies = list(random_replies(model, prepare_turn(model, ASK, TOOLS, {"name": "get"}), 5))
    assert all([name for name, _ in reply.calls] == ["get"] for reply in replies)
    assert any(reply.reasoning for reply in replies)


@everywhere
def test_strict_tools_are_constrained_once_a_call_opens(chat_model, name, marker_tokens):
    model = chat_model(template_of(name, "<think>"), marker_tokens)
    replies = list(random_replies(model, prepare_turn(model, ASK, STRICT_TOOLS), 30))
    assert {bool(reply.calls) for reply in replies} == {False, True}
    markers = [opener for opener in FORMATS[name].openers if opener != "{"]
    assert not any(marker in reply.content for reply in replies for marker in markers)


@everywhere
def test_one_call_at_most_if_parallel_calls_are_off(chat_model, name, marker_tokens):
    model = chat_model(template_of(name), marker_tokens)
    turn = prepare_turn(model, ASK, TOOLS, parallel_tool_calls=False)
    assert {len(reply.calls) for reply in random_replies(model, turn, 20)} == {0, 1}


@everywhere
def test_a_reply_is_either_calls_or_an_answer_in_its_schema(chat_model, name, marker_tokens):
    model = chat_model(template_of(name, "<think>"), marker_tokens)
    turn = prepare_turn(model, ASK, STRICT_TOOLS, schema=ANSWER)
    replies = list(random_replies(model, turn, 30))
    assert {(bool(r.calls), bool(r.content)) for r in replies} == {(False, True), (True, False)}
    for reply in replies:
        jsonschema.validate(json.loads(reply.content or "{}"), ANSWER)


@pytest.mark.parametrize("marker_tokens", [False, True])
@pytest.mark.parametrize("opening", ["", "<think>\n"])
@pytest.mark.parametrize(
    "constraint",
    [{"regex": " ?[ab]{2}"}, {"grammar": 'start: " "? /[ab]{2}/'}, {"grammar": 'root ::= "ab"'}],
)
def test_a_model_may_reason_before_a_constrained_answer(
    chat_model, marker_tokens, opening, constraint
):
    model = chat_model(template_of("hermes", "<think>", opening), marker_tokens)
    turn = prepare_turn(model, ASK, **constraint)
    assert all(re.fullmatch(" ?[ab]{2}", reply.content) for reply in random_replies(model, turn))
    assert accepts(model, turn, "<think>\nIs a < b?\n</think>\n\nab".removeprefix(opening))
    assert accepts(model, turn, "ab") == (not opening)


@pytest.mark.parametrize("marker_tokens", [False, True])
@pytest.mark.parametrize(
    "name, text",
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>'),
        ("llama", '{"name": "f", "parameters": {"a": "x"}}'),
        ("llama", '<|python_tag|>{"name": "f", "parameters": {"a": "x"}}'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": "x"}'),
        ("mistral-list", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "x"}}]'),
        ("list", '<tool_call>[{"name": "f", "arguments": {"a": "x"}}]</tool_call>'),
        (
            "qwen-xml",
            "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_a_call_as_its_family_writes_it_is_allowed(chat_model, marker_tokens, name, text):
    model = chat_model(template_of(name), marker_tokens)
    tools = [tool("f", {"a": {"type": "string"}}, strict=True)]
    for options in {"tool_choice": "required"}, {}, {"schema": ANSWER}:
        turn = prepare_turn(model, ASK, tools, **options)
        assert accepts(model, turn, text)
        assert not accepts(model, turn, text.replace('"a"', '"b"').replace("=a", "=b"))
        if options:
            assert accepts(model, turn, '{"a": "<b>"}') == ("schema" in options)
        if not text.startswith("{"):
            assert accepts(model, turn, f"I will.\n{text}") == (not options)
        assert accepts(model, turn, "A <tool> [or] two. ") == (not options)


@pytest.mark.parametrize("marker_tokens", [False, True])
def test_a_reply_on_channels_is_reasoning_and_then_a_call_or_an_answer(chat_model, marker_tokens):
    model = chat_model(template_of("harmony", "<|channel|>analysis<|message|>"), marker_tokens)
    forced = list(random_replies(model, prepare_turn(model, ASK, TOOLS, "required")))
    assert all(len(reply.calls) == 1 and not reply.content for reply in forced)
    assert any(reply.reasoning for reply in forced)
    free = random_replies(model, prepare_turn(model, ASK, STRICT_TOOLS), 20)
    assert {bool(reply.calls) for reply in free} == {False, True}
    for reply in random_replies(model, turn := prepare_turn(model, ASK, schema=ANSWER)):
        jsonschema.validate(json.loads(reply.content), ANSWER)
    reasoned = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant"
    assert accepts(model, turn, reasoned + "<|channel|>final<|message|>{}")
    assert not accepts(model, turn, reasoned + "{}")


def test_a_chat_on_channels_keeps_only_the_answers(chat_model):
    written = (
        "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Hi"
    )
    chat = Chat(chat_model(template_of("harmony")), regex=re.escape(written))
    assert "".join(chat.reply("Go.")) == written
    assert chat.messages[-1] == {"role": "assistant", "content": "Hi"}


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_reasoning_ends_within_its_budget(chat_model, tools):
    model = chat_model(template_of("hermes", "<think>"), marker_tokens=True)
    turn = prepare_turn(model, ASK, tools, reasoning_budget=8)
    assert accepts(model, turn, "<think>1234567</think>\n\nThe answer may be long.")
    assert not accepts(model, turn, "<think>123456789</think>")
    assert not accepts(model, turn, "<think>12")
    assert max(len(reply.reasoning) for reply in random_replies(model, turn, 40)) in range(1, 9)


def test_the_arguments_of_a_constrained_call_stream(chat_model):
    parser = prepare_turn(chat_model(template_of("hermes")), ASK, TOOLS, "required").parser()
    events = parser.push('<tool_call>\n{"name": "get", "arguments": {"text": "a')
    assert events == [CallStart(0, "get"), CallArguments(0, '{"text": "a')]


def test_a_free_reply_has_no_grammar(chat_model):
    assert prepare_turn(chat_model(template_of("hermes", "<think>")), ASK, TOOLS).grammar is None


def test_a_schema_that_xml_cannot_follow_is_refused(chat_model):
    either = tool("f", anyOf=[{"required": ["a"]}, {"required": ["b"]}])
    with pytest.raises(InputError, match=r"parameters of f .* without anyOf"):
        prepare_turn(chat_model(template_of("qwen-xml")), ASK, [either], "required")
