import socket
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import anthropic
import openai
import pytest
from hdcc.runtime import load
from hdcc.runtime.fast.native import lib
from hdcc.tools.server import exchange, limits, listener

from .serving import BODIES, CONTEXT, HELLO, MESSAGES, RESPONSES, events_of, wait_until

LONG = {"max_tokens": CONTEXT, "ignore_eos": True}


def before_each_pass(served_file, action):
    """No guess pays, so that each pass gives a reply one token."""
    model = load(served_file, threads=1)
    call, passes = model.engine.call, (lib.hdcc_advance, lib.hdcc_check)
    model.pass_cost.record, model.pass_cost.token = lambda *_: None, 1e9

    def watched(function, *arguments):
        if function in passes:
            action()
        call(function, *arguments)

    model.engine.call = watched
    return model


@pytest.fixture
def slow(served_file):
    """It takes as long for a token as a real model does."""
    return before_each_pass(served_file, lambda: time.sleep(0.02))


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_a_reply_that_runs_or_waits(serve, slow, stream):
    server = serve(slow, max_running=1)
    with server.connect(stream=stream, **LONG):
        server.wait_for(requests_running=1)
        with server.connect(stream=stream, n=2, **LONG):
            server.wait_for(requests_waiting=2)
        server.wait_for(requests_running=1, requests_waiting=0)
    server.wait_for(requests_running=0, **{'requests_total{reason="cancelled"}': 3})


def test_a_full_queue_refuses_until_there_is_room(serve, slow):
    server = serve(slow, max_running=1, max_waiting=2)
    assert server.post(n=4).status_code == 400
    with server.connect(n=2, **LONG):
        server.wait_for(requests_running=1, requests_waiting=1)
        refused = server.post(n=2)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    server.wait_for(requests_running=0, requests_waiting=0)
    assert server.post(n=3, max_tokens=1).status_code == 200


def test_text_arrives_while_the_reply_is_written(serve, slow):
    server = serve(slow)
    with server.chat(stream=True, max_tokens=CONTEXT, extra_body={"regex": "a{4000}"}) as chunks:
        for _, chunk in zip(range(4), chunks, strict=False):
            assert chunk.choices[0].finish_reason is None
        assert server.metrics()["requests_running"] == 1


def test_a_waiting_stream_is_kept_alive_with_comments(serve, slow, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.002)
    response = serve(slow).post(stream=True, regex="abc")
    assert "\n: waiting\n\n" in response.text
    deltas = [chunk["choices"][0]["delta"] for chunk in events_of(response)[:-1]]
    assert "".join(delta.get("content", "") for delta in deltas) == "abc"


def test_a_client_that_stalls_loses_its_place(serve, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.2)
    server = serve(max_running=1, max_waiting=0)
    (listening,) = server.server.servers[0].sockets
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with server.connect(stream=True, logprobs=True, top_logprobs=20, **LONG):
        wait_until(lambda: server.metrics()["generated_tokens_total"])
        wait_until(lambda: server.post().status_code == 200)

    with socket.create_connection(listening.getsockname()) as unfinished:
        unfinished.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\n")
        unfinished.sendall(b"Content-Length: 9\r\n\r\n{")
        assert unfinished.recv(100).startswith(b"HTTP/1.1 408")


def test_the_server_goes_on_after_the_engine_fails(serve, served_file):
    passes = count(1)
    server = serve(before_each_pass(served_file, lambda: 1 / (next(passes) % 4)))
    endless = {"extra_body": {"ignore_eos": True}}
    with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
        server.chat(**endless)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(server.chat(stream=True, **endless))
    with pytest.raises(anthropic.APIStatusError, match="ZeroDivisionError"):
        list(server.anthropic.messages.create(**BODIES[MESSAGES], stream=True, **endless))
    failed = events_of(server.post(RESPONSES, stream=True, ignore_eos=True))
    assert [event["type"] for event in failed[-2:]] == ["error", "response.failed"]
    assert server.chat(max_tokens=2).choices


def test_one_replys_error_leaves_the_others(serve, model):
    server = serve(cache_bytes=512 * model.bytes_per_token)
    with ThreadPoolExecutor() as threads:
        outgrown = threads.submit(server.post, **LONG)
        fitting = [server.post(messages=HELLO, seed=1) for _ in range(5)]
    assert "budget" in outgrown.result().json()["error"]["message"]
    assert [response.status_code for response in fitting] == [200] * 5


def test_a_shutdown_finishes_short_replies_and_ends_long_ones(serve, slow, monkeypatch):
    monkeypatch.setattr(listener, "GRACE_SECONDS", 3)
    server = serve(slow)
    with ThreadPoolExecutor() as threads:
        whole, streamed = (threads.submit(server.post, stream=s, **LONG) for s in (False, True))
        server.wait_for(requests_running=2)
        with server.chat(stream=True, max_tokens=20, extra_body={"ignore_eos": True}) as short:
            server.server.should_exit = True
            assert list(short)[-1].choices[0].finish_reason == "length"
    assert whole.result().status_code == 503
    *_, error, done = events_of(streamed.result())
    assert (error["error"]["message"], done) == ("the server is shutting down", "[DONE]")
