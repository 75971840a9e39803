"""One reply: its stops, its constraints and its log-probabilities."""

import json
import random
import re
import signal
from contextlib import suppress

import numpy as np
import pytest
from hdcc.runtime import Chat, HdccError, load

PROMPT = [5, 6, 7]
SCHEMA = {
    "type": "object",
    "properties": {"zebra": {"type": "boolean"}, "apple": {"enum": ["é", 7]}},
    "required": ["apple", "zebra"],
    "additionalProperties": False,
}


def reciting(text):
    return {"regex": re.escape(text)}


@pytest.mark.parametrize(
    ("stop", "shown", "found"),
    [
        (["潮"], "ab abc ", "潮"),
        (["abc"], "ab ", "abc"),
        (["b abc 潮", "bc"], "ab a", "bc"),
        (["c", "abc"], "ab ", "abc"),
        (["end!"], "ab abc 潮 end", None),
        ("b a", "a", "b a"),
    ],
)
def test_text_ends_before_the_stop_string_that_ends_first(talker, stop, shown, found):
    options, steps = reciting("ab abc 潮 end") | {"stop": stop}, []
    reply = talker.complete(PROMPT, on_step=steps.append, **options)
    assert "".join(step.text for step in steps) == reply.text == shown
    assert (reply.finish_reason, reply.stop_string) == ("stop", found)
    assert talker.decode(talker.generate(PROMPT, **options)) == shown
    whole = talker.decode(talker.generate(PROMPT, include_stop=True, **options))
    assert whole == shown + (found or "")


def test_stop_strings_leave_the_end_token_on_and_ids_replace_it(talker):
    ending = {"logit_bias": {talker.text.stop_tokens[0]: 100}}
    assert list(talker.generate(PROMPT, 3, stop=["\n"], **ending)) == []
    assert len(list(talker.generate(PROMPT, 3, stop=[], **ending))) == 3
    assert talker.complete(PROMPT, 3, stop=[], **ending).finish_reason == "length"


@pytest.mark.parametrize("seed", range(5))
def test_a_schema_keeps_its_order_and_ends_at_the_closing_brace(talker, seed):
    steps = []
    reply = talker.complete(PROMPT, schema=SCHEMA, temperature=900, seed=seed, on_step=steps.append)
    assert re.fullmatch('{"zebra": (true|false), "apple": ("é"|7)}', reply.text)
    assert (steps[-1].text, steps[-1].finish) == ("}", "stop")


@pytest.mark.parametrize("grammar", ['start: "a" ("x" | "y")+ "b"', 'root ::= "a" [xy]+ "b"'])
def test_a_grammar_is_in_lark_or_gbnf_in_either_engine(talker, talker_path, grammar):
    text = talker.complete(PROMPT, grammar=grammar, temperature=5).text
    assert re.fullmatch("a[xy]+b", text)
    assert (
        load(talker_path, "literal").complete(PROMPT, grammar=grammar, temperature=5).text == text
    )


@pytest.mark.parametrize("regex", ["", "a?"])
def test_a_grammar_may_allow_an_empty_reply(talker, regex):
    reply = talker.complete(PROMPT, regex=regex, logit_bias={talker.text.stop_tokens[0]: 100})
    assert (reply.text, reply.finish_reason) == ("", "stop")


def test_a_model_with_no_stop_token_follows_a_grammar(talker):
    talker.text.stop_tokens = []
    assert re.fullmatch("[ab]{3}", talker.complete(PROMPT, regex="[ab]{3}").text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": [""]}, "1 to 1024 characters"),
        ({"stop": [b"a"]}, "a string or a token id"),
        ({"stop": ["\ud800"]}, "Unicode"),
        ({"stop": [str(n) for n in range(65)]}, "64 stop strings"),
        ({"logprobs": 21}, "from 0 to 20"),
        ({"logit_bias": {9999: 1}}, "9999"),
        ({"regex": "("}, "cannot be used"),
        ({"regex": "(a{1000}){300}"}, "forces a text"),
        ({"regex": "a", "schema": {}}, "schema and regex"),
        ({"schema": "{}"}, "JSON object"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"$ref": "file:///other.json"}}, "cannot be used"),
        ({"schema": {"const": "a" * 2**18}}, "the limit is 262,144"),
        ({"grammar": "root ::= ("}, "cannot be used"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_refused_when_it_is_made(talker, options, message):
    with pytest.raises(HdccError, match=message):
        talker.generate(PROMPT, **options)


def test_log_probabilities_are_the_models_own(talker):
    steps = []
    reply = talker.complete(
        PROMPT, 9, temperature=3, presence_penalty=1, logprobs=3, stop=(), on_step=steps.append
    )
    logits = talker([*PROMPT, *reply.tokens[:-1]])[len(PROMPT) - 1 :].astype(float)
    for step, row in zip(steps, logits - np.log(np.exp(logits).sum(1))[:, None], strict=True):
        assert step.logprob == pytest.approx(row[step.token], abs=2e-3)
        assert [token for token, _ in step.top] == np.argsort(-row)[:3].tolist()


def test_a_chat_samples_as_the_author_chose_unless_told_otherwise(talker):
    def reply(**options):
        return "".join(Chat(talker, **options).reply("Hi", 12))

    greedy, sampled = reply(), reply(temperature=2, top_k=9)
    talker.text.sampling = {"temperature": 2, "top_k": 9}
    assert reply() == reply(temperature=None) == sampled != greedy == reply(temperature=0)
    prompt = talker.encode_chat([{"role": "user", "content": "Hi"}])
    assert talker.decode(talker.generate(prompt, 12)) == greedy


def test_a_chat_takes_a_schema_and_template_variables(talker):
    talker.text.template = "{{ messages[-1].content }}{{ mood }}{{ tools[0].name }}"
    chat = Chat(talker, tools=[{"name": "!"}], variables={"mood": "?"}, schema=SCHEMA)
    assert list(json.loads("".join(chat.reply("Hi")))) == ["zebra", "apple"]
    assert talker.decode(chat.stream.tokens).startswith("Hi?!{")


def test_two_generations_on_one_stream_never_mix(talker):
    stream = talker.stream()
    first = talker.generate(PROMPT, 6, stop=[], stream=stream)
    next(first), next(talker.generate([50, 60, 70], 6, stop=[], stream=stream))
    with pytest.raises(HdccError, match="moved by another call"):
        next(first)


def test_the_prompt_is_taken_when_generate_is_called(talker):
    ids = np.array(PROMPT, np.uint32)
    expected, later = list(talker.generate(ids, 5)), talker.generate(ids, 5)
    ids[:] = 9
    assert list(later) == expected


def test_a_refused_call_leaves_the_stream_alone(talker, talker_path):
    (stream := talker.stream())(range(4, 204))
    with pytest.raises(HdccError, match="another model"):
        load(talker_path).generate(PROMPT, 3, stream=stream)
    assert stream.position == 200


def test_no_interruption_locks_a_stream(talker, causal, real_inputs):
    program, x = load(causal), real_inputs[0, :1].copy()
    streams, rows = [talker.stream(), talker.stream()], program.stream()
    calls = [
        lambda: talker.advance(streams, [5, 6]),
        lambda: (streams[0].truncate(0), streams[1].copy()),
        lambda: rows(x),
        lambda: program.advance([rows], x, [1]),
    ]
    draw, before = random.Random(0), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(8000):
            with suppress(KeyboardInterrupt):
                call = draw.choice(calls)
                signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-6, 5e-5))
                call()
                signal.setitimer(signal.ITIMER_REAL, 0)
            for stream in streams:
                stream.truncate(0)
            rows.copy()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
