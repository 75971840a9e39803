import json
from typing import Literal

import pydantic
import pytest

from .serving import BODIES, CHAT, HELLO, RESPONSES, WEATHER, brief_reasoning

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": True}]


def both_ways(server, extra=None, **options):
    """The whole response, and the events of a stream, which must end in the same one."""
    options = BODIES[RESPONSES] | options | {"extra_body": {"seed": 2, **(extra or {})}}
    whole = server.openai.responses.create(**options)
    events = list(server.openai.responses.create(stream=True, **options))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{whole.status}"
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    ids = {"id", "call_id"}
    assert [o.model_dump(exclude=ids) for o in output] == [
        o.model_dump(exclude=ids) for o in whole.output
    ]
    return whole, events


def joined(events, name):
    return "".join(event.delta for event in events if event.type == f"response.{name}.delta")


def test_text_comes_in_the_apis_order_with_its_log_probabilities(server):
    whole, events = both_ways(server, {"regex": "aé"}, top_logprobs=2, temperature=0.5)
    assert (whole.output_text, joined(events, "output_text")) == ("aé", "aé")
    assert (whole.status, whole.temperature, whole.usage.output_tokens) == ("completed", 0.5, 3)
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    streamed = [s.logprob for e in events if e.type.endswith("text.delta") for s in e.logprobs]
    assert streamed == [score.logprob for score in whole.output[0].content[0].logprobs]
    assert len(streamed) == 3


def test_a_reply_that_is_cut_short_is_incomplete(server):
    whole, _ = both_ways(server, {"regex": "a{20}"})
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_call_and_its_output_give_the_prompt_that_they_do_as_a_chat(server):
    forced = {"type": "function", "name": "weather"}
    whole, events = both_ways(server, max_output_tokens=300, tools=TOOLS, tool_choice=forced)
    (call,) = whole.output
    assert joined(events, "function_call_arguments") == call.arguments
    assert list(json.loads(call.arguments)) == ["city", "celsius"]

    output = {"type": "function_call_output", "call_id": call.call_id, "output": "snow"}
    items = [{"role": "developer", "content": "Two."}, *HELLO, call.model_dump(), output]
    called = {"id": call.call_id, "function": {"name": "weather", "arguments": call.arguments}}
    chat = [
        {"role": "system", "content": "One.\n\nTwo."},
        *HELLO,
        {"role": "assistant", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "snow"},
    ]
    answers = [
        server.post(RESPONSES, input=items, instructions="One.", seed=1, receipt=True),
        server.post(CHAT, messages=chat, seed=1, receipt=True),
    ]
    assert answers[0].json()["receipt"] == answers[1].json()["receipt"]


@pytest.mark.parametrize("summary", [None, "auto"])
def test_reasoning_is_an_item_that_can_be_sent_back(thinker, model, summary):
    reasoning = {"effort": "low", "summary": summary}
    whole, events = both_ways(
        thinker, brief_reasoning(model), max_output_tokens=30, reasoning=reasoning
    )
    assert [item.type for item in whole.output] == ["reasoning", "message"]
    (part,) = whole.output[0].summary if summary else whole.output[0].content
    assert part.text == joined(events, "reasoning_summary_text" if summary else "reasoning_text")
    again = thinker.openai.responses.create(
        model="any", input=[*HELLO, *whole.output, *HELLO], max_output_tokens=1
    )
    assert again.usage.input_tokens > whole.usage.input_tokens


def test_the_client_parses_a_streamed_schema(server):
    class Weather(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    with server.openai.responses.stream(model="any", input="Hi", text_format=Weather) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Weather)
