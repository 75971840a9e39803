import json
import logging
import socket

import anthropic
import openai
import pytest
from hdcc.tools.server import limits

from .serving import BODIES, CHAT, COMPLETIONS, CONTEXT, HELLO, MESSAGES, RESPONSES

PICTURE = "http://127.0.0.1:9/cat.png"


def refusal(response, status=400):
    """The message, which must come in the shape of the API that was called."""
    assert response.status_code == status
    answer = response.json()
    if MESSAGES in response.url.path:
        assert (answer["type"], list(answer["error"])) == ("error", ["type", "message"])
    else:
        assert list(answer["error"]) == ["message", "type", "param", "code"]
    return answer["error"]["message"]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "changes", "named"),
    [
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"model": None}, "model"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "needs content"),
        (CHAT, {"messages": [HELLO[0] | {"images": ["abc"]}]}, "messages.0.images"),
        (CHAT, {"messages": user({"type": "image_url", "image_url": PICTURE})}, "only text"),
        (CHAT, {"messages": HELLO * (limits.MESSAGES + 1)}, "at most"),
        (CHAT, {"metadata": [[]] * limits.JSON_CONTAINERS}, "objects and arrays"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"seed": 2**64}, "seed"),
        (CHAT, {"n": limits.CHOICES + 1}, "n:"),
        (CHAT, {"stop": ["a"] * (limits.STOPS + 1)}, "stop"),
        (CHAT, {"stop": "a" * (limits.STOP_CHARACTERS + 1)}, "stop"),
        (CHAT, {"top_logprobs": 2}, "logprobs"),
        (CHAT, {"logit_bias": {"the": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"99999": 1}}, "99999"),
        (CHAT, {"logit_bias": dict.fromkeys(range(limits.BIASES + 1), 1)}, "at most"),
        (CHAT, {"regex": "("}, "cannot be used"),
        (CHAT, {"regex": "a", "response_format": {"type": "json_object"}}, "only one"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (CHAT, {"json_schema": {"const": "a" * limits.SCHEMA_BYTES}}, "limit"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0"),
        (CHAT, {"chat_template_kwargs": {"parse_special": True}}, "parse_special"),
        (CHAT, {"chat_template_kwargs": {"model": 1}}, "model"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [10**30]}, "token ids"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "at most"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"echo": True, "logprobs": 1}, "echo"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "stores nothing"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools.0.type"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": user({"type": "input_image", "image_url": PICTURE})}, "only text"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": user({"type": "image", "source": {"url": PICTURE}})}, "image"),
        (MESSAGES, {"messages": user({"type": "thinking", "thinking": "a"})}, "user's turn"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(server, path, changes, named):
    assert named in refusal(server.post(path, stream=True, **changes))


@pytest.mark.parametrize(
    ("path", "changes"),
    [
        (CHAT, {"user": "u", "metadata": {"a": "b"}, "store": False, "modalities": ["text"]}),
        (CHAT, {"tools": [], "stop": None, "audio": None, "top_k": -1, "logit_bias": {}}),
        (COMPLETIONS, {"best_of": 1, "suffix": "", "echo": False, "logprobs": None}),
        (RESPONSES, {"store": False, "include": ["reasoning.encrypted_content"]}),
        (MESSAGES, {"metadata": {"user_id": "u"}, "thinking": {"type": "disabled"}}),
    ],
)
def test_fields_that_ask_for_nothing_are_accepted(server, path, changes):
    plain, other = (server.post(path, seed=1, receipt=True, **each) for each in ({}, changes))
    assert plain.json()["receipt"]["tokens"] == other.json()["receipt"]["tokens"]


@pytest.mark.parametrize("path", BODIES)
def test_malformed_json_is_a_400(server, path):
    good = json.dumps(BODIES[path])
    for body in [
        *(b"", b"[]", b"null", b"\xff", good[:-1]),
        good.replace("Hello", r"\ud800"),
        *(good.replace("{", f'{{"top_p": {x},', 1) for x in ("NaN", "1e999", "9" * 400)),
        good.replace("{", '{"json_schema": {"maximum": 1e999},', 1),
        good.replace("{", f'{{"user": {"[" * 100_000},', 1),
    ]:
        assert refusal(server.http.post(path, content=body))
    assert server.http.post(path, content=good.encode("utf-8-sig")).status_code == 200


@pytest.mark.parametrize("arguments", [r'{"a": "\ud800"}', '{"a": NaN}', "[" * 100_000, "{"])
def test_malformed_arguments_in_the_history_are_no_server_error(server, arguments):
    call = {"id": "c", "function": {"name": "f", "arguments": arguments}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]
    assert server.post(messages=messages).status_code in (200, 400)


def test_a_prompt_past_the_context_is_a_400_before_any_streaming(server):
    long = [{"role": "user", "content": "x" * CONTEXT}]
    with pytest.raises(openai.BadRequestError) as refused:
        server.chat(messages=long, stream=True)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="context"):
        server.anthropic.messages.create(model="any", messages=long, max_tokens=1, stream=True)
    assert "context" in refusal(server.post(COMPLETIONS, prompt=[5] * CONTEXT, stream=True))


def test_a_prompt_past_the_caches_budget_is_too(serve, model):
    server = serve(cache_bytes=128 * model.bytes_per_token)
    assert "budget" in refusal(server.post(COMPLETIONS, prompt=[5] * 200, stream=True))


def test_a_large_body_is_refused_declared_or_chunked(server):
    megabytes = [b" " * 2**20] * ((limits.BODY_BYTES >> 20) + 1)
    for content in b"".join(megabytes), iter(megabytes):
        assert "limit" in refusal(server.http.post(MESSAGES, content=content), 413)


def test_unknown_routes_are_refused_in_the_same_shape(server):
    refusal(server.http.post("/v1/embeddings"), 404)
    refusal(server.http.get(MESSAGES), 405)
    refusal(server.http.get("/page/..%2Fapp.py"), 404)


def test_no_url_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        refusal(server.post(json_schema={"$ref": url}))
        refusal(server.post(messages=user({"type": "image_url", "image_url": {"url": url}})))
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_no_prompt_is_logged_even_by_a_failure(server, monkeypatch, caplog, capfd):
    def fail(model, messages, **options):
        raise KeyError(messages[0]["content"])

    caplog.set_level(logging.WARNING)
    private = "".join(["my", "secret"])
    refusal(server.post(messages=[{"role": private, "content": private}]))
    monkeypatch.setattr("hdcc.tools.server.job.prepare_turn", fail)
    assert "KeyError" in refusal(server.post(messages=[{"role": "user", "content": private}]), 500)
    assert "KeyError" in caplog.text
    assert private not in caplog.text + "".join(capfd.readouterr())
