"""A reply depends on the file, the request and the seed, and on nothing else."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from hdcc.runtime import kernel_sets, load

from .serving import WEATHER, serving

CLIENTS = 64
SETTINGS = {
    "temperature": [0, 0.6, 1.4],
    "top_p": [0.5, 0.9],
    "top_k": [3, 40],
    "min_p": [0.1],
    "repetition_penalty": [1.3],
    "presence_penalty": [0.8],
    "frequency_penalty": [-0.5, 1.0],
    "logit_bias": [{"70": 3, "71": -100}],
}
CONSTRAINTS = [{}, {}, {}, {"regex": "[a-eé ]{5,30}"}, {"json_schema": WEATHER}]


def random_request(seed):
    """Prompts share starts of several lengths, which end inside pages of the cache and at them."""
    rng = random.Random(seed)
    system = ("Be exact. " * 30)[: rng.choice([0, 30, 55, 56, 119, 300])]
    question = "".join(rng.choices("abé語 \n", k=rng.randint(1, 40)))
    extra = {name: rng.choice(values) for name, values in SETTINGS.items() if rng.random() < 0.4}
    extra |= rng.choice(CONSTRAINTS) | {"seed": rng.getrandbits(53)}
    shared = {"model": "any", "max_tokens": rng.randint(1, 24), "extra_body": extra}
    messages, stop = [{"role": "user", "content": question}], rng.choice([[], ["e", "ab"]])
    if seed % 4 == 0:
        return ask_anthropic, shared | {
            "system": system,
            "messages": messages,
            "stop_sequences": stop,
        }
    messages.insert(0, {"role": "system", "content": system})
    scores = {"logprobs": True, "top_logprobs": rng.randint(0, 2), "n": rng.choice([1, 1, 2])}
    return ask_openai, shared | scores | {"messages": messages, "stop": stop}


def ask_openai(server, request, stream):
    answer = server.openai.chat.completions.create(stream=stream, **request)
    texts, scores, finishes = [""] * request["n"], [[] for _ in range(request["n"])], {}
    for chunk in answer if stream else [answer]:
        for choice in chunk.choices:
            texts[choice.index] += (choice.delta if stream else choice.message).content or ""
            scores[choice.index] += choice.logprobs.content if choice.logprobs else []
            finishes[choice.index] = choice.finish_reason
    return texts, scores, finishes


def ask_anthropic(server, request, stream):
    if stream:
        with server.anthropic.messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**request)
    return message.content[0].text, message.stop_reason, message.usage.output_tokens


REQUESTS = [random_request(seed) for seed in range(CLIENTS)]


def replies(server, clients, stream):
    with ThreadPoolExecutor(clients) as threads:
        asked = [threads.submit(partial(ask, server, each, stream)) for ask, each in REQUESTS]
    return [reply.result() for reply in asked]


@pytest.fixture(scope="module")
def alone(model):
    """One client's whole replies."""
    with serving(model) as server:
        return replies(server, 1, stream=False)


def test_64_clients_get_the_same_from_a_cold_cache_and_a_warm_one(serve, alone):
    server = serve()
    assert replies(server, CLIENTS, stream=True) == alone
    cold = server.metrics()
    assert replies(server, CLIENTS, stream=False) == alone
    assert server.metrics()["cached_tokens_total"] > 2 * cold["cached_tokens_total"]


def test_a_small_cache_and_a_queue_change_nothing(serve, model, alone):
    budget = 1024 * model.bytes_per_token
    server = serve(max_running=5, cache_bytes=budget)
    assert replies(server, CLIENTS, stream=False) == alone
    assert server.metrics()["cache_bytes"] <= budget


@pytest.mark.parametrize("isa", kernel_sets())
def test_each_kernel_set_gives_the_same(serve, served_file, alone, isa):
    assert replies(serve(load(served_file, threads=2, isa=isa)), 16, stream=False) == alone
