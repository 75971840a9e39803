"""Copies of a stream share its pages, and no logit shows it."""

import sys
from pathlib import Path

import numpy as np
import pytest
from hdcc.runtime import kernel_sets, load
from hdcc.runtime.format.ir import Opcode
from hdcc.runtime.program import ENGINES

from ..csrc.write_hybrid_vectors import hybrid_model
from ..random_models import random_model

PAGE = 64
MODELS = {
    "attention-and-mesh": random_model(1, [Opcode.ATTEND] * 2, mesh=True),
    "hybrid": random_model(2, [Opcode.ATTEND, Opcode.CONVOLVE], mesh=True),
    "large-pages": random_model(4, [Opcode.ATTEND] * 8, context=2048),
}


def size_of(*streams):
    return streams[0].model.engine.size_of([stream.cache for stream in streams])


def after(model, count):
    stream = model.stream()
    stream(np.arange(count) % model.vocabulary, last=True)
    return stream


@pytest.mark.parametrize("isa", kernel_sets())
@pytest.mark.parametrize("name", MODELS)
def test_any_mix_of_copies_and_truncations_gives_the_logits_of_a_fresh_start(name, isa):
    model, rng = load(MODELS[name], isa=isa, threads=2), np.random.default_rng(0)
    streams = [(after(model, 70), list(np.arange(70) % 24))]
    for _ in range(40):
        source, ids = streams[rng.integers(len(streams))]
        kept = min(len(ids), rng.choice([0, 63, 64, 65, rng.integers(150), 150]))
        streams = [*streams[-3:], (source.copy(), ids[:kept])]
        streams[-1][0].truncate(kept)
        moving = [pair for pair in streams if rng.random() < 0.6 and len(pair[1]) < 160]
        more = [rng.integers(24, size=rng.choice([1, 2, 39])).tolist() for _ in moving]
        given = np.array([token for own in more for token in own], int)
        rows = model.advance([s for s, _ in moving], given, list(map(len, more)), last=True)
        for (stream, ids), own, row in zip(moving, more, rows, strict=True):
            ids += own
            fresh = model.stream()
            assert fresh(ids, last=True).tobytes() == row.tobytes()
            assert fresh.save() == stream.save()


def test_many_streams_hold_a_common_prefix_once():
    model = load(MODELS["large-pages"])
    prompt, empty = after(model, 30 * PAGE + 5), size_of(model.stream())
    page = (size_of(prompt) - empty) // 31
    assert 1 << 16 <= PAGE * model.bytes_per_token <= page <= 1.07 * PAGE * model.bytes_per_token
    copies = [prompt.copy() for _ in range(64)]
    assert size_of(prompt, *copies, prompt) == 31 * page + 65 * empty
    model.advance(copies, [1] * 64)
    assert size_of(*copies) == (30 + 64) * page + 64 * empty
    prompt.truncate(2 * PAGE)
    assert size_of(prompt) == 2 * page + empty


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_streams_that_come_and_go_leave_the_process_no_larger():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    model, rng = load(MODELS["large-pages"], threads=1), np.random.default_rng(0)
    saved = [after(model, pages * PAGE).save() for pages in (1, 3, 8)]
    before, streams, most = resident(), [None] * 60, 0
    for _ in range(600):
        streams[rng.integers(60)] = model.stream(saved[rng.integers(3)])
        most = max(most, size_of(*filter(None, streams)))
    assert most > 16 << 20 and resident() - before < most + (6 << 20)
    streams.clear()
    assert resident() - before < 6 << 20


@pytest.mark.parametrize("engine", ENGINES)
def test_a_hybrid_settles_in_pieces(engine):
    model = load(hybrid_model(), engine)
    stream = after(model, 50)
    stream.truncate(40)
    for settled in 0, 15, 30, 40:
        assert (stream.position, stream.cache.settled) == (40, settled)
        rest = stream.copy()
        rest.truncate(settled)
        assert rest.cache.settled == settled
        model.engine.settle(stream.cache, 15)
    assert stream.cache.save() == after(model, 40).save()


def test_copies_share_snapshots_and_a_truncation_releases_them():
    stream = after(load(hybrid_model()), 20)
    plain = size_of(stream)
    stream.cache.mark()
    assert size_of(stream) - plain >= stream.model.engine.info.snapshot_size > 0
    assert size_of(stream, stream.copy()) == size_of(stream) + size_of(stream.model.stream())
    stream.truncate(19)
    assert size_of(stream) == plain
    assert load(MODELS["attention-and-mesh"]).engine.info.snapshot_size == 0
