import json

from .serving import BODIES, CHAT, HELLO, MESSAGES, WEATHER, events_of

TOOLS = [{"name": "weather", "description": "Looks outside.", "input_schema": WEATHER}]


def both_ways(server, extra=None, **options):
    """The whole message, which must be what the client puts together from the stream."""
    options = BODIES[MESSAGES] | options | {"extra_body": {"seed": 2, **(extra or {})}}
    whole = server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    varying = {"id": True, "usage": True, "content": {"__all__": {"id", "parsed_output"}}}
    assert whole.model_dump(exclude=varying) == streamed.model_dump(exclude=varying)
    assert whole.usage.output_tokens == streamed.usage.output_tokens
    return whole


def prompt_of(server, path, **options):
    return server.post(path, receipt=True, **options).json()["receipt"]["request"]["prompt"]


def test_events_come_in_the_apis_order(server):
    events = events_of(server.post(MESSAGES, stream=True, regex="abc", receipt=True))
    assert list(dict.fromkeys(event["type"] for event in events)) == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert events[-2]["receipt"]["text"] == "abc"


def test_each_way_of_ending_is_named(server):
    assert both_ways(server, {"regex": "ab"}).stop_reason == "end_turn"
    assert both_ways(server, {"regex": "a{20}"}).stop_reason == "max_tokens"
    stopped = both_ways(server, {"regex": "abcd"}, stop_sequences=["x", "bc"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "bc")
    assert stopped.content[0].text == "a"


def test_a_forced_call_has_its_input(server):
    forced = {"type": "any", "disable_parallel_tool_use": True}
    message = both_ways(server, max_tokens=300, tools=TOOLS, tool_choice=forced)
    (call,) = message.content
    assert (message.stop_reason, call.name) == ("tool_use", "weather")
    assert list(call.input) == ["city", "celsius"]


def test_a_call_that_is_cut_short_still_has_an_object(server):
    options = {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "weather"}, "seed": 1}
    whole = server.post(MESSAGES, max_tokens=300, receipt=True, **options).json()["receipt"]["text"]
    message = server.post(MESSAGES, max_tokens=whole.index("celsius") + 3, **options).json()
    assert message["stop_reason"] == "max_tokens"
    assert list(message["content"][0]["input"]) == ["city"]


def test_a_history_gives_the_prompt_that_it_does_as_a_chat(server):
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "snow"}
    blocks = [
        {"role": "assistant", "content": [{"type": "text", "text": "I'll look."}, use]},
        {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
    ]
    call = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "I'll look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "snow"},
        {"role": "user", "content": "And?"},
    ]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    function = {"name": "weather", "description": "Looks outside.", "parameters": WEATHER}
    assert prompt_of(server, MESSAGES, system=system, messages=HELLO + blocks, tools=TOOLS) == (
        prompt_of(server, CHAT, messages=chat, tools=[{"type": "function", "function": function}])
    )


def test_a_last_assistant_message_is_continued(server, model):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    assert model.decode(prompt_of(server, MESSAGES, messages=begun)).endswith("assistant\nWell")


def test_thinking_is_a_block_of_its_own_that_ends_at_its_budget(thinker, model):
    thinking = {"type": "enabled", "budget_tokens": 10}
    only_a = {"logit_bias": {model.text.tokenizer.token_to_id("a"): 100}}
    message = both_ways(thinker, only_a, max_tokens=30, thinking=thinking)
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert message.content[0].thinking == "a" * 10


def test_an_output_format_is_followed(server):
    config = {"format": {"type": "json_schema", "schema": WEATHER}}
    message = server.anthropic.messages.create(
        model="any", messages=HELLO, max_tokens=99, output_config=config
    )
    assert list(json.loads(message.content[0].text)) == ["city", "celsius"]


def test_counted_tokens_are_those_read_and_those_cached(server):
    options = {"model": "any", "messages": HELLO, "system": "Count this.", "tools": TOOLS}
    counted = server.anthropic.messages.count_tokens(**options).input_tokens
    for _ in range(2):
        usage = server.anthropic.messages.create(max_tokens=1, **options).usage
        assert usage.input_tokens + usage.cache_read_input_tokens == counted
    assert usage.input_tokens == 1
