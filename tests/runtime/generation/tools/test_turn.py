"""What a chat template is given."""

import copy
import json

import pytest
from hdcc.runtime.errors import ContextError, InputError
from hdcc.runtime.generation.tools import prepare_turn

from .replies import FORMATS, INLINE, Reply, parsed, template_of, tool

PLAIN = "{{ {'messages': messages} | tojson }}"
TOOLS = [tool("add", {"a": {"type": "integer"}})]
ASK = [{"role": "user", "content": "Go."}]
CALLS = [
    {"id": f"call_{a}", "type": "function", "function": {"name": "add", "arguments": arguments}}
    for a, arguments in [(1, '{"a": 1}'), (2, {"a": 2})]
]
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    *ASK,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_2", "content": "two"},
    {"role": "tool", "tool_call_id": "call_1", "content": "one"},
]


def given(model, *arguments, **options):
    return json.loads(model.decode(prepare_turn(model, *arguments, **options).prompt))


def roles(messages):
    return [message["role"] for message in messages]


@pytest.mark.parametrize("name", FORMATS)
def test_the_template_chooses_the_format(chat_model, name):
    assert prepare_turn(chat_model(template_of(name)), ASK, TOOLS).shape.calls.name == name


def test_a_template_that_knows_tools_gets_them_and_the_calls_in_its_own_terms(chat_model):
    before = copy.deepcopy(HISTORY)
    found = given(chat_model(template_of("mistral")), HISTORY, TOOLS)
    system, _, assistant, *results = found["messages"]
    assert system == {"role": "system", "content": "Be brief."}
    assert found["tools"][0]["function"]["parameters"] == TOOLS[0]["function"]["parameters"]
    calls = assistant["tool_calls"]
    assert [call["function"]["arguments"] for call in calls] == [{"a": 1}, {"a": 2}]
    assert all(len(call["id"]) == 9 and call["id"].isalnum() for call in calls)
    assert [(result["tool_call_id"], result["content"]) for result in results] == [
        (calls[0]["id"], "one"),
        (calls[1]["id"], "two"),
    ]
    assert before == HISTORY


def test_a_template_that_would_drop_a_call_gets_it_as_text(chat_model):
    found = given(chat_model(template_of("granite-3").replace("tool_calls", "")), HISTORY, TOOLS)
    assert found["tools"] and roles(found["messages"])[2:] == ["assistant", "tool", "tool"]
    assert found["messages"][2]["content"].startswith('<|tool_call|> [{"name": "add", "arguments"')


def test_older_mistral_templates_keep_the_system_message_after_a_result(chat_model):
    messages = given(chat_model(template_of("mistral-list")), HISTORY, TOOLS)["messages"]
    assert messages[0] == {"role": "user", "content": "Be brief.\n\nGo."}


def test_llama_gets_one_call_in_each_message(chat_model):
    messages = given(chat_model(template_of("llama")), HISTORY, TOOLS)["messages"][2:]
    assert roles(messages) == ["assistant", "tool"] * 2
    assert [len(message["tool_calls"]) for message in messages[::2]] == [1, 1]
    assert [message["content"] for message in messages[1::2]] == ["one", "two"]


@pytest.mark.parametrize("name", INLINE)
def test_any_other_template_gets_plain_turns_in_the_format_that_is_parsed(chat_model, name):
    model = chat_model(f"{{# {FORMATS[name].sign} #}}{PLAIN}")
    system, _, assistant, results = messages = given(model, HISTORY, TOOLS)["messages"]
    assert roles(messages) == ["system", "user", "assistant", "user"]
    assert system["content"].startswith("Be brief.") and '"name": "add"' in system["content"]
    assert results["content"].index("one") < results["content"].index("two")
    reply = parsed(prepare_turn(model, ASK, TOOLS).shape, [assistant["content"]])
    assert reply == Reply(calls=(("add", '{"a": 1}'), ("add", '{"a": 2}')))


def test_the_tool_template_serves_only_requests_with_tools(chat_model):
    model = chat_model(PLAIN)
    model.text.tool_template = template_of("hermes")
    assert given(model, HISTORY, TOOLS)["tools"]
    assert roles(given(model, HISTORY)["messages"]) == ["system", "user", "assistant", "user"]


def test_without_tools_the_prompt_is_that_of_encode_chat(chat_model):
    model, messages = chat_model(PLAIN), [{"role": "system", "content": "Hi."}, *ASK, *ASK]
    assert prepare_turn(model, messages).prompt == model.encode_chat(messages)
    turn = prepare_turn(model, messages, TOOLS, "none")
    assert turn.prompt == model.encode_chat(messages) and not turn.shape.tools


def test_the_user_says_a_system_message_that_the_template_refuses(chat_model):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}"
    messages = given(chat_model(refusal + PLAIN), HISTORY[:2])["messages"]
    assert messages == [{"role": "user", "content": "Be brief.\n\nGo."}]


@pytest.mark.parametrize(
    "template, options, reply",
    [
        (PLAIN, {}, Reply("<think>a</think>b")),
        (PLAIN + "{# </think> #}", {}, Reply("b", "a")),
        (PLAIN + "<think>{% if off %}</think>\n{% endif %}", {}, Reply("b", "a")),
        (
            PLAIN + "<think>{% if off %}</think>\n{% endif %}",
            {"off": 1},
            Reply("<think>a</think>b"),
        ),
    ],
)
def test_reasoning_is_parsed_where_the_prompt_allows_it(chat_model, template, options, reply):
    turn = prepare_turn(chat_model(template), ASK, **options)
    assert parsed(turn.shape, "<think>a</think>b") == reply


def test_a_continued_reply_may_be_in_its_reasoning(chat_model):
    model = chat_model("{# </think> #}{% for m in messages %}{{ m.content }}.{% endfor %}")
    messages = [*ASK, {"role": "assistant", "content": "<think>Well, let us see what is asked"}]
    turn = prepare_turn(model, messages, continue_final_message=True)
    assert parsed(turn.shape, "a</think>b") == Reply("b", "a")


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"tools": TOOLS * 2}, "two tools are named add"),
        ({"tools": TOOLS * 200}, "the limit is 128"),
        ({"tools": [tool("a b")]}, r"tools\[0\] needs a name"),
        ({"tools": [{"type": "web_search"}]}, "must be a function"),
        ({"tools": [tool("f", type="array")]}, "schema of an object"),
        ({"tool_choice": {"name": "f"}}, "not one of the tools"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tools": [], "tool_choice": "required"}, "there are no tools"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "message 0 has no name"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]},
            "not a JSON object",
        ),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(chat_model, changes, cause):
    with pytest.raises(InputError, match=cause):
        prepare_turn(chat_model(PLAIN), **{"messages": ASK, "tools": TOOLS} | changes)


def test_tools_far_past_the_context_are_refused(chat_model):
    with pytest.raises(ContextError):
        prepare_turn(chat_model(PLAIN), ASK, [tool("f", description="word " * 50_000)])
