"""A sliding window frees the pages that it has passed, and that changes no logit."""

import random

import numpy as np
import pytest
from hdcc.compiler import compile_model
from hdcc.runtime import load
from hdcc.runtime.generation import Request, Scheduler

from ..checkpoints import VOCABULARY, saved, tiny_model
from .generation.test_scheduler import finished

CONTEXT, WINDOW = 6000, 70
IDS = np.random.default_rng(0).integers(2, VOCABULARY, size=CONTEXT)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two blocks slide, and the one between them does not."""
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    model = tiny_model("gemma3_text", 3, CONTEXT, sliding_window=WINDOW, layer_types=kinds)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)
        return compile_model(saved(model, tmp_path_factory.mktemp("gemma")), max_kl=9).data


def size_of(*streams):
    return streams[0].model.engine.size_of([stream.cache for stream in streams])


def test_only_the_full_attention_grows(data):
    model = load(data)
    stream = model.stream()
    stream(IDS[:1024], last=True)
    size, saved_size = size_of(stream), len(stream.save())
    stream(IDS[1024:5120], last=True)
    lasting = 4096 * (model.bytes_per_token - model.sliding_bytes_per_token)
    assert model.window == WINDOW and model.sliding_bytes_per_token > 0.6 * model.bytes_per_token
    assert lasting <= size_of(stream) - size < 1.1 * lasting
    assert len(stream.save()) - saved_size < lasting
    assert size_of(stream, stream.copy()) < size_of(stream) + 10_000


def test_a_short_way_back_or_a_snapshot_needs_no_reading_again(data):
    stream = load(data).stream()
    stream(IDS[:500], last=True)
    stream.mark()
    stream(IDS[500:2000], last=True)
    for kept, unsettled in (2000 - 256, 0), (1000, 500), (500, 0), (300, 300):
        stream.truncate(kept)
        assert stream.unsettled == unsettled


@pytest.mark.parametrize("seed", range(6))
def test_no_way_of_moving_a_stream_changes_a_logit(data, seed):
    draw, model = random.Random(seed), load(data, threads=1 + seed % 2)
    expected, streams = model(IDS[:1500]), [model.stream()]
    for _ in range(60):
        stream = draw.choice(streams)
        at, move = stream.position, draw.choice("ffffttmcsp")
        if move == "f" and (ids := IDS[at : min(at + draw.choice([1, 70, 600]), 1500)]).size:
            assert stream(ids).tobytes() == expected[at : at + len(ids)].tobytes()
        elif move == "t":
            stream(IDS[::-1][: draw.choice([1, 400])], last=True)
            stream.truncate(max(at - draw.choice([0, 100, 500]), 0))
        elif move == "m":
            stream.mark()
        elif move == "p":
            stream.settle(draw.choice([1, 100]))
        elif move in "cs":
            streams = [stream, stream.copy() if move == "c" else model.stream(stream.cache.save())]


def test_the_engines_save_and_restore_the_same_bytes(data):
    fast, literal = load(data), load(data, "literal")
    expected, one, other = fast(IDS[:205]), fast.stream(), literal.stream()
    one(IDS[:200], last=True), other(IDS[:200], last=True)
    assert one.save() == other.save() and one.save()[3] == 3
    for model in fast, literal:
        stream = model.stream(one.save())
        assert stream(IDS[200:205]).tobytes() == expected[200:].tobytes()
        stream.truncate(20)
        assert stream(IDS[20:25]).tobytes() == expected[20:25].tobytes()


def test_a_prompt_fits_a_budget_that_it_would_pass_without_the_window(data):
    model = load(data, threads=1)
    scheduler = Scheduler(model, cache_bytes=4000 * model.bytes_per_token)
    replies = []
    for end in 5800, 5900:
        replies.append(scheduler.submit(Request.of(model, [*IDS[:end], 5], 3)))
        finished(scheduler)
    assert replies[1].tokens == list(model.generate([*IDS[:5900], 5], 3))
    assert replies[1].cached_tokens >= 5800
