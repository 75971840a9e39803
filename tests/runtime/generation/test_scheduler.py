"""Batching, the prefix cache and the memory budget change the time, and never a reply."""

import random

import pytest
from hdcc.runtime import ContextError, kernel_sets, load
from hdcc.runtime.generation import Request, Scheduler

from ...csrc.write_hybrid_vectors import hybrid_model

SYSTEM = [4 + n * 7 % 250 for n in range(300)]


def finished(scheduler):
    steps = {}
    while scheduler.busy:
        for generation, step in scheduler.step():
            steps.setdefault(generation, []).append(step)
    return steps


def drawn_request(model, draw):
    room = min(model.context - 24, 400)
    start = [token % model.vocabulary for token in SYSTEM[: draw.choice([0, 60, 64, 200])]]
    prompt = start + draw.choices(range(model.vocabulary), k=draw.choice([1, 2, 30, 150]))
    options = {"temperature": draw.choice([0, 1]), "seed": draw.getrandbits(64), "logprobs": 2}
    options |= draw.choice(
        [{}, {"repetition_penalty": 1.3}, {"frequency_penalty": 1, "min_p": 0.1}]
    )
    if model.file.packed_tokenizer:
        options |= draw.choice([{}, {"stop": ["e", "ab"]}, {"regex": "[a-f]{3,20}"}])
    return prompt[:room], draw.randrange(24), options | {"receipt": True}


@pytest.mark.parametrize("seed", range(12))
def test_a_reply_is_that_of_the_request_alone(talker_path, seed):
    draw, source = random.Random(seed), hybrid_model() if seed % 3 == 0 else talker_path
    alone, model = (
        load(source, threads=1, draft=False),
        load(source, threads=2, isa=draw.choice(kernel_sets())),
    )
    budget = draw.choice([8, 20, 1000]) * 64 * model.bytes_per_token + 4096
    scheduler = Scheduler(model, draw.choice([1, 5, 64]), budget)
    asked, steps = {}, {}
    while len(asked) < 30 or scheduler.busy:
        for _ in range(draw.choice([0, 0, 1, 6]) * (len(asked) < 30)):
            prompt, count, options = drawn_request(model, draw)
            asked[scheduler.submit(Request.of(model, prompt, count, **options))] = (
                prompt,
                count,
                options,
            )
        if asked and draw.random() < 0.03:
            draw.choice(list(asked)).cancel()
        for generation, step in scheduler.step():
            steps.setdefault(generation, []).append(step)
        assert scheduler.cache_size() <= budget
    for generation, (prompt, count, options) in asked.items():
        expected = []
        reply = alone.complete(prompt, count, on_step=expected.append, **options)
        if generation.finish_reason == "cancelled":
            assert steps[generation][:-1] == expected[: len(generation.tokens)]
        else:
            assert steps[generation] == expected and generation.receipt() == reply.receipt()


def test_a_common_prefix_is_read_once_and_held_once(talker, read):
    scheduler, page = Scheduler(talker), 64 * talker.bytes_per_token
    read.clear()
    replies = [
        scheduler.submit(Request.of(talker, [*SYSTEM, 4 + n, 5], 3, stop=())) for n in range(64)
    ]
    finished(scheduler)
    assert sum(map(sum, read)) == len(SYSTEM) + 64 * (2 + 2)
    assert [reply.cached_tokens for reply in replies] == [0, *[len(SYSTEM)] * 63]
    assert max(map(len, read)) == 64
    assert scheduler.cache_size() < (len(SYSTEM) // 64 + 64) * page * 1.1


def test_a_later_turn_reads_only_what_is_new(talker, read):
    scheduler = Scheduler(talker)
    first = scheduler.submit(Request.of(talker, SYSTEM, 10, stop=()))
    finished(scheduler)
    read.clear()
    second = scheduler.submit(Request.of(talker, [*SYSTEM, *first.tokens, 9, 9], 1))
    finished(scheduler)
    assert read == [[3]] and second.cached_tokens == len(SYSTEM) + 9


def test_a_long_prompt_keeps_neither_a_reply_nor_a_short_prompt_waiting(talker, read):
    scheduler = Scheduler(talker)
    read.clear()
    writing = scheduler.submit(Request.of(talker, [5], 50, stop=()))
    scheduler.step()
    long = scheduler.submit(Request.of(talker, SYSTEM * 2, 1, stop=()))
    short = scheduler.submit(Request.of(talker, [7] * 20, 1, stop=()))
    scheduler.step()
    assert short.tokens and not long.tokens
    while not long.tokens:
        scheduler.step()
    assert len(writing.tokens) == len(read) > 6 and max(map(sum, read)) <= 96


def test_what_cannot_fit_the_budget_fails_alone(talker):
    scheduler = Scheduler(talker, cache_bytes=150 * talker.bytes_per_token)
    with pytest.raises(ContextError, match="300 tokens does not fit in its budget"):
        scheduler.submit(Request.of(talker, SYSTEM, 1))
    growing, small = (scheduler.submit(Request.of(talker, [n], 5 * n, stop=())) for n in (40, 20))
    finished(scheduler)
    assert growing.finish_reason == "error" and "budget" in str(growing.error)
    assert small.tokens == list(talker.generate([20], 100, stop=()))


def test_a_budget_of_one_page_serves_request_after_request(talker):
    scheduler = Scheduler(talker, cache_bytes=100 * talker.bytes_per_token)
    replies = [scheduler.submit(Request.of(talker, SYSTEM[:25], 9, stop=())) for _ in range(3)]
    finished(scheduler)
    assert [reply.finish_reason for reply in replies] == ["length"] * 3


def test_a_cancelled_reply_leaves_at_once_whether_it_runs_or_waits(talker):
    scheduler = Scheduler(talker, max_running=1)
    replies = [scheduler.submit(Request.of(talker, [5], 500, stop=())) for _ in range(2)]
    scheduler.step()
    assert (scheduler.running, scheduler.waiting) == (1, 1)
    for reply in replies:
        reply.cancel()
    assert [step.finish for _, step in scheduler.step()] == ["cancelled"] * 2
    assert not scheduler.busy


def test_a_pass_with_no_memory_is_tried_again_with_fewer_streams(talker, monkeypatch):
    scheduler, advance = Scheduler(talker), talker.engine.advance
    expected = [list(talker.generate([n], 9, stop=())) for n in (5, 6, 7)]

    def short_of_memory(feeds):
        if len(feeds) > 2:
            raise MemoryError
        advance(feeds)

    monkeypatch.setattr(talker.engine, "advance", short_of_memory)
    replies = [scheduler.submit(Request.of(talker, [n], 9, stop=())) for n in (5, 6, 7)]
    finished(scheduler)
    assert [reply.tokens for reply in replies] == expected
