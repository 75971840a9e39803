"""A real server on the loopback, with the real clients."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from functools import cached_property

import anthropic
import httpx
import openai
from hdcc.tools.server import create_app
from hdcc.tools.server.listener import Address, Server, url_of

CONTEXT = 4096
HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"model": "any", "messages": HELLO, "max_tokens": 8},
    COMPLETIONS: {"model": "any", "prompt": "Hello", "max_tokens": 8},
    RESPONSES: {"model": "any", "input": "Hello", "max_output_tokens": 8},
    MESSAGES: {"model": "any", "messages": HELLO, "max_tokens": 8},
}
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "celsius": {"type": "boolean"}},
    "required": ["city", "celsius"],
    "additionalProperties": False,
}


class Clients:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False)

    @cached_property
    def openai(self):
        """It checks every answer against the API's types."""
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="k", max_retries=0, _strict_response_validation=True
        )

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(
            base_url=self.url, api_key="k", max_retries=0, _strict_response_validation=True
        )

    def post(self, path=CHAT, headers=None, **changes):
        return self.http.post(path, content=json.dumps(BODIES[path] | changes), headers=headers)

    def chat(self, **options):
        return self.openai.chat.completions.create(**BODIES[CHAT] | options)

    def connect(self, path=CHAT, **changes):
        """Sends a request on a socket of its own, and reads nothing."""
        body, address = json.dumps(BODIES[path] | changes), httpx.URL(self.url)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection = socket.create_connection((address.host, address.port), timeout=120)
        connection.sendall((head + body).encode())
        return connection

    def metrics(self):
        lines = self.http.get("/metrics").text.splitlines()
        pairs = [line.removeprefix("hdcc_").split() for line in lines if line[0] != "#"]
        return {name: int(value) for name, value in pairs}

    def wait_for(self, **wanted):
        wait_until(lambda: wanted.items() <= self.metrics().items())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def brief_reasoning(model):
    """Settings under which any weights write about ten a's, close the reasoning, and go on."""
    token = model.text.tokenizer.token_to_id
    biases = {str(token("a")): 100, str(token("</think>")): 80}
    return {"logit_bias": biases, "frequency_penalty": 2.0}


def events_of(response):
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


@contextmanager
def serving(model, wrap=None, **options):
    with Address.of("127.0.0.1", 0).listen() as listening:
        app = create_app(model, name="tiny", **options)
        server, clients = Server(app), Clients(url_of(listening))
        server.config.app = wrap(app) if wrap else app
        clients.server, clients.service = server, app.state.service
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield clients
        finally:
            server.should_exit = True
            thread.join()
            clients.http.close()
