# ruff: noqa: RUF001

import json
import random
import sys

import pytest
from hdcc.runtime.generation.tools import Content, Reasoning, ReplyParser
from hdcc.runtime.generation.tools.definitions import read_tools
from hdcc.runtime.generation.tools.formats import REASONING_FORMATS
from hdcc.runtime.generation.tools.reply import ReplyShape

from .replies import FORMATS, INLINE, Reply, cut, parsed, tool

TOOLS = read_tools([tool("say", {"text": {"type": "string"}}), tool("wait")])
SAY, WAIT = '{"name": "say", "arguments": {"text": "é }"}}', '{"name": "wait", "arguments": {}}'
BOTH = ("say", '{"text": "é }"}'), ("wait", "{}")
TWO_CALLS = {
    "hermes": f"<tool_call>\n{SAY}\n</tool_call>\n<tool_call>{WAIT}</tool_call>",
    "list": f"<tool_call>[{SAY}, {WAIT}]</tool_call>",
    "llama": f"<|python_tag|>{SAY}; <|python_tag|>{WAIT}".replace("arguments", "parameters"),
    "mistral-list": f"[TOOL_CALLS] [{SAY}, {WAIT}]",
    "mistral": '[TOOL_CALLS]say[ARGS]{"text":"é }"}[TOOL_CALLS]wait[CALL_ID]a1b2c3d4e[ARGS]{}',
    "qwen-xml": "<tool_call>\n<function=say>\n<parameter=text>\né }\n</parameter>\n</function>\n"
    "</tool_call>\n<function=wait>\n</function>\n</tool_call>",
    "granite-3": f"<|tool_call|>[{SAY}, {WAIT}]",
    "lfm": f"<|tool_call_start|>[say(text='é }}'), {WAIT}]<|tool_call_end|>",
    "gemma": '<|tool_call>call:say{text:<|"|>é }<|"|>}<tool_call|>'
    "<|tool_call>call:wait{}<tool_call|>",
    "deepseek": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>say\n```json\n"
    '{"text": "é }"}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>wait\n'
    "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
}


def shape(name="hermes", tools=TOOLS, **fields):
    return ReplyShape(FORMATS[name], tools, reasoning=REASONING_FORMATS[0], **fields)


@pytest.mark.parametrize("name", INLINE)
def test_reasoning_content_and_calls_go_to_their_fields(name):
    text = f"<think>\nFirst,\n\nthink.\n</think>\n\nBefore.{TWO_CALLS[name]}After."
    assert parsed(shape(name), text) == Reply("Before.After.", "First,\n\nthink.", BOTH)


@pytest.mark.parametrize("name", INLINE)
def test_nothing_is_a_call_without_tools(name):
    assert parsed(shape(name, {}), TWO_CALLS[name]) == Reply(TWO_CALLS[name])


@pytest.mark.parametrize("name", INLINE)
def test_a_call_that_is_cut_short_or_unknown_is_content(name):
    text = TWO_CALLS[name]
    for length in range(1, text.index("é") + 1):
        is_bare_marker = text[:length].strip() in FORMATS[name].openers
        assert parsed(shape(name), text[:length]) == Reply("" if is_bare_marker else text[:length])
    assert parsed(shape(name, read_tools([tool("other")])), text) == Reply(text)


@pytest.mark.parametrize("name", INLINE)
def test_damaged_replies_parse_alike_in_any_pieces_and_lose_nothing(name):
    rng = random.Random(0)
    for _ in range(150):
        pieces = cut(f" So: {TWO_CALLS[name]}\n"[rng.choice([0, 5]) :], rng)
        pieces[rng.randrange(len(pieces))] = rng.choice(["", '"', "\\", "\n", *pieces])
        text = "".join(pieces)
        reply = parsed(shape(name), [text])
        assert reply == parsed(shape(name), text) == parsed(shape(name), pieces)
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in reply.calls)
        assert reply.calls or reply.content == text


def test_a_second_call_that_is_cut_short_is_content():
    text = f'<tool_call>{SAY}</tool_call><tool_call>{{"name": "wa'
    assert parsed(shape(), text) == Reply('<tool_call>{"name": "wa', calls=BOTH[:1])


def test_text_is_given_as_soon_as_it_cannot_be_a_marker():
    parser = ReplyParser(shape())
    assert parser.push("<think>a </") == [Reasoning("a")]
    assert parser.push("b></think>c <tool") == [Reasoning(" </b>"), Content("c")]
    assert parser.push("s>") == [Content(" <tools>")]


def test_the_prompt_may_have_opened_the_reasoning():
    opened = shape(reasoning_is_open=True)
    assert parsed(opened, "Hm.\n</think>\n\nYes.") == Reply("Yes.", "Hm.")
    assert parsed(opened, "<think>Hm.</think>Yes.") == Reply("Yes.", "Hm.")
    assert parsed(shape(), " Write <think>.") == Reply(" Write <think>.")


def test_llama_calls_without_a_marker_only_at_the_start():
    assert parsed(shape("llama"), f"\n{SAY}") == Reply(calls=BOTH[:1])
    assert parsed(shape("llama"), f"Like {SAY}") == Reply(f"Like {SAY}")


@pytest.mark.parametrize(
    "arguments, given",
    [
        ('"{\\"a\\": 1}"', '{"a": 1}'),
        ('{"a": "x\ny"}', '{"a": "x\\ny"}'),
        ('{"a": "\\ud83d"}', '{"a": "\\ud83d"}'),
        ('{"a": 1e999}', None),
        ("[1]", None),
        pytest.param('{"a": ' + "[" * 5000 + "]" * 5000 + "}", None, id="deep"),
    ],
)
def test_arguments_are_always_a_json_object(arguments, given):
    text = f'<tool_call>{{"name": "say", "arguments": {arguments}}}</tool_call>'
    assert parsed(shape(), [text]) == (Reply(calls=(("say", given),)) if given else Reply(text))


@pytest.mark.parametrize(
    "schema, text, value",
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, " a </parameter> b\n", " a </parameter> b\n"),
        ({"type": "string", "minLength": 1}, "true", "true"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "4", 4),
        ({"$ref": "#/$defs/digits"}, "12", "12"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({"type": "integer"}, "many", "many"),
    ],
)
def test_an_xml_value_takes_the_type_of_its_schema(schema, text, value):
    tools = read_tools([tool("f", {"a": schema}, **{"$defs": {"digits": {"type": "string"}}})])
    call = f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
    assert parsed(shape("qwen-xml", tools), call).calls == (("f", json.dumps({"a": value})),)


@pytest.mark.parametrize(
    "name, start, repeated",
    [
        ("hermes", "", " "),
        ("hermes", "<think>a", "\n"),
        ("hermes", "", '<tool_call>{"'),
        ("hermes", "", '<tool_call>"{'),
        ("llama", "", "{"),
        ("list", "<tool_call>[", f"{WAIT}, "),
        ("qwen-xml", "<function=say><parameter=text>", "</parameter>  "),
        ("qwen-xml", "", "<function=say><parameter=text>"),
    ],
)
def test_work_is_linear_in_the_reply(name, start, repeated):
    def steps(count):
        calls = []
        sys.setprofile(lambda frame, event, argument: calls.append(None))
        try:
            parsed(shape(name), start + repeated * count)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert steps(200) < 4.2 * steps(50)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (r"""(a=true, b=[None, -1.5, (2,)], c={'d': "\\\")'"})""",
         {"a": True, "b": [None, -1.5, [2]], "c": {"d": "\\\")'"}}),
        ("()", {}),
        ("('unnamed')", None),
        ("(a=exit(1))", None),
        ("(**{'a': 1})", None),
        ("(a={1}, b=b'', c=1j)", None),
        ("(a=" + "[" * 5000 + ")", None),
    ],
)  # fmt: skip
def test_a_call_in_python_holds_only_named_literals(written, arguments):
    text = f"<|tool_call_start|>[say{written}]<|tool_call_end|>"
    calls = (("say", json.dumps(arguments)),)
    assert parsed(shape("lfm"), text) == (Reply(text) if arguments is None else Reply(calls=calls))
