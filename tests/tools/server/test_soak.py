"""Mixed requests, with disconnects and bad input, must leave nothing behind."""

import gc
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from hdcc.runtime.generation import Generation
from hdcc.tools.server.reply import Choice
from hdcc.tools.server.worker import Ticket

from .serving import BODIES, CHAT, COMPLETIONS, CONTEXT, RESPONSES, WEATHER, wait_until

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
BAD = [{"temperature": -1}, {"regex": "("}, {"unheard_of": 1}, {"seed": "\ud800"}]


def mixed_request(server, seed):
    rng = random.Random(seed)
    path, text = rng.choice(list(BODIES)), rng.randbytes(rng.randint(1, 150)).hex()
    key = {COMPLETIONS: "prompt", RESPONSES: "input"}.get(path, "messages")
    body = {key: [{"role": "user", "content": text}] if key == "messages" else text}
    body |= {"stream": rng.random() < 0.5, "receipt": rng.random() < 0.2}
    kind = rng.choice(["plain", "plain", "regex", "tools", "bad", "long", "disconnect"])
    if kind == "disconnect":
        with server.connect(max_tokens=CONTEXT, ignore_eos=True, stream=True) as connection:
            for _ in range(rng.randrange(3)):
                connection.recv(1000)
        return
    if kind == "tools":
        path, body = CHAT, {"tools": TOOLS, "tool_choice": "required", "n": 2, "logprobs": True}
    elif kind == "long":
        path, body = COMPLETIONS, {"prompt": text + "x" * CONTEXT}
    elif kind == "regex":
        body["regex"] = f"{text[:8]}[a-z]+"
    elif kind == "bad":
        body |= rng.choice(BAD)
    assert server.post(path, **body).status_code == (400 if kind in ("bad", "long") else 200)


def soak(server, seeds):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda seed: mixed_request(server, seed), seeds))
    server.wait_for(requests_running=0, requests_waiting=0)


def alive():
    gc.collect()
    kinds = Counter(map(type, gc.get_objects()))
    return kinds[Ticket] + kinds[Choice] + kinds[Generation]


def test_a_soak_leaves_no_reply_and_a_cache_within_its_budget(serve, model):
    budget, before = 8192 * model.bytes_per_token, alive()
    server = serve(cache_bytes=budget, max_running=4, max_waiting=60)
    soak(server, range(300))
    wait_until(lambda: alive() <= before)
    assert 0 < server.metrics()["cache_bytes"] <= budget
    assert server.post(n=64, max_tokens=1).status_code == 200
