"""A mesh's state follows the model's cache, on both hosts."""

import copy

import numpy as np
import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach
from hdcc.surrogate.hosts import find_stack
from hdcc.surrogate.hosts.history import FIRST_TOKEN, PADDING, TOKEN, History, advance
from hdcc.surrogate.patching import patched

# In the sliding and hybrid models, blocks 2 and 5 have full attention, and the others do not.
LAYOUTS = [[(0, 1)], [(2, 3)], [(4, 5)], [(0, 2)], [(2, 2), (5, 5)], [(0, 1), (3, 4)], [(0, 5)]]


def test_chunks_and_single_tokens_equal_one_pass(tiny, family, host_name, program, tokens, close):
    driver = tiny(family, host_name)
    for layout in LAYOUTS:
        with patched(driver.model, [program(*window) for window in layout]):
            expected = driver.logits(tokens)
            close(driver.chunked(tokens, [5, 1, 7]), expected)
            close(driver.chunked(tokens, [1, 8, 1, 1, 2]), expected)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("window", [(0, 2), (2, 3), (4, 5), (0, 5)])
def test_cached_and_padded_generation_equal_uncached(
    tiny, family, host_name, window, program, tokens
):
    driver = tiny(family, host_name)
    attach(driver.model, program(*window))
    prompts = [tokens[0].tolist(), tokens[1, :3].tolist(), tokens[1, 4:11].tolist()]
    expected = [driver.greedy_uncached(prompt, 5) for prompt in prompts]
    assert driver.generate(prompts[:1], 5) == expected[:1]
    assert driver.generate(prompts, 5) == expected


def test_the_mesh_gives_the_same_bits_however_it_is_fed(tiny, host_name, program, tokens):
    driver = tiny(host=host_name)
    attach(driver.model, program(0, 1))
    seen = []
    blocks = find_stack(driver.model).blocks
    blocks[5] = driver.calling(blocks[5], np.copy)
    blocks[2] = driver.calling(blocks[2], lambda x: seen.append(x) or x)
    driver.logits(tokens)
    driver.chunked(tokens[1:], [5, 1, 7])
    assert np.array_equal(np.concatenate(seen[1:], axis=1), seen[0][1:])


@pytest.mark.parametrize("count", [3, 9, 13])
def test_trimming_is_exact(tiny, host_name, program, tokens, count, close):
    driver = tiny("gpt2", host_name)
    attach(driver.model, program(0, 1), program(2, 2), program(4, 5))
    cache = driver.cache()
    other = np.concatenate([tokens[:, :-count], tokens[::-1, :count]], axis=1)
    driver.chunked(other, [6, 1, 1, 4, 1], cache)
    driver.trim(cache, count)
    close(driver.logits(tokens[:, -count:], cache), driver.logits(tokens)[:, -count:])


def test_two_conversations_and_a_fork_keep_apart(tiny, host_name, program, tokens, close):
    driver = tiny(host=host_name)
    attach(driver.model, program())
    expected = driver.logits(tokens)
    caches = [driver.cache(), driver.cache()]
    for row, cache in enumerate(caches):
        driver.logits(tokens[row, None, :6], cache)
    driver.logits(tokens[1:, :4], copy.deepcopy(caches[0]))
    for row, cache in enumerate(caches):
        close(driver.logits(tokens[row, None, 6:], cache), expected[row, None, 6:])


def test_a_cache_from_before_or_from_another_mesh_is_refused(tiny, host_name, program, tokens):
    driver = tiny(host=host_name)

    def filled():
        cache = driver.cache()
        driver.logits(tokens, cache)
        return cache

    native = filled()
    with patched(driver.model, program(seed=1)):
        other, again = filled(), filled()
    with pytest.raises(HdccError, match="without the same mesh at blocks 2-3"):
        driver.logits(tokens, again)
    attach(driver.model, program())
    for cache in (native, other):
        with pytest.raises(HdccError, match="without the same mesh at blocks 2-3"):
            driver.logits(tokens, cache)


def test_any_history_of_calls_and_trims_gives_the_bits_of_one_pass(program):
    random, mesh = np.random.default_rng(0), program()
    history, rows, marks = History(), np.zeros((0, 64), np.float32), np.zeros(0, np.int8)
    for _ in range(400):
        if random.random() < 0.1:
            length = max(0, history.length - int(random.choice([1, 3, 40])))
            history, rows, marks = history.truncated(mesh, length), rows[:length], marks[:length]
        count = random.choice([1, 2, 50], p=[0.9, 0.07, 0.03])
        x = random.normal(size=(count, 64)).astype(np.float32)
        kinds = random.choice([PADDING, TOKEN, FIRST_TOKEN], count, p=[0.1, 0.89, 0.01])
        y, (stream,) = advance(mesh, [history], x[None], kinds[None])
        history = history.then(stream, x, kinds, truncatable=True)
        rows, marks = np.concatenate([rows, x]), np.concatenate([marks, kinds])
        start = max([0, *np.flatnonzero(marks == FIRST_TOKEN)])
        document = rows[start:][marks[start:] != PADDING]
        assert np.array_equal(y[0, -1], x[-1] if kinds[-1] == PADDING else mesh(document)[-1])
