"""A stream whose state cannot be wound back: its marks, and what it saves."""

import hashlib
import struct

import numpy as np
import pytest
from hdcc.runtime import ArtifactError, kernel_sets, load
from hdcc.runtime.format.artifact import DIGEST_SIZE
from hdcc.runtime.program import ENGINES

from ..csrc.write_hybrid_vectors import hybrid_model

DATA, IDS = hybrid_model(), np.random.default_rng(0).integers(7, size=80)
SETTLED = 24 + 4 * 2
CONVOLVED = SETTLED + 4
SIZES = CONVOLVED + 3 * 4 * 10
CELLS = SIZES + 2 * 4
"""In a saved stream of two tokens."""


def after(count, engine="fast", **choices):
    stream = load(DATA, engine, **choices).stream()
    stream(IDS[:count])
    return stream


def settled(stream):
    """How many tokens its state has taken, as C would save it."""
    return struct.unpack_from("<I", stream.cache.save(), 24 + 4 * stream.position)[0]


def test_going_back_starts_from_the_last_mark_or_the_last_place_gone_back_to():
    stream, expected = after(10), load(DATA)(IDS)
    stream.mark()
    stream(IDS[10:])
    for kept, start in (80, 80), (70, 10), (75, 70), (75, 75), (40, 10), (10, 10), (9, 0), (30, 9):
        stream = stream.copy()
        stream.truncate(kept)
        assert settled(stream) == start
        if kept < len(IDS):
            assert stream(IDS[kept:]).tobytes() == expected[kept:].tobytes()


def test_generating_leaves_a_mark_before_whatever_the_next_prompt_may_rewrite():
    stream = after(1)
    for length, start in (10, 1), (20, 10), (21, 10), (21, 10), (30, 21):
        next(stream.model.generate(IDS[:length], 1, stream=stream, stop=()))
        rewritten = stream.copy()
        rewritten.truncate(length - 3)
        assert settled(rewritten) == start


@pytest.mark.parametrize("engine", ENGINES)
def test_a_truncated_stream_saves_and_goes_on_as_a_fresh_one(engine):
    stream = after(20)
    stream.mark()
    stream(IDS[20:70])
    stream.truncate(66)
    restored = load(DATA, engine).stream(stream.cache.save())  # with 46 tokens to read again
    assert restored.position == 66 and settled(restored) == 20
    assert restored.copy()(IDS[66:]).tobytes() == load(DATA)(IDS)[66:].tobytes()
    assert restored.save() == stream.save() == after(66).save()


def forged(*patches):
    body = bytearray(after(2).save()[:-DIGEST_SIZE])
    for at, kind, value in patches:
        struct.pack_into("<" + kind, body, at, value)
    return bytes(body) + hashlib.sha256(body).digest()


@pytest.mark.parametrize(
    "patch",
    [
        (SETTLED, "I", 3),
        (SETTLED, "I", 1),
        (SETTLED, "I", 0),
        *((CONVOLVED, "f", value) for value in (0.5, -0.0, 2.0**60, np.inf, np.nan)),
        (SIZES - 4, "f", 1.0),
        (SIZES, "f", 2.0**53),
        (SIZES, "f", -1.0),
        (CELLS, "i", 2**29 + 2**14 + 1),
    ],
    ids=str,
)
def test_a_saved_state_that_no_tokens_could_leave_is_refused(patch):
    with pytest.raises(ArtifactError, match="cannot restore"):
        load(DATA).stream(forged(patch))


@pytest.mark.parametrize("size", [0.0, 1.0, 2.0**52])
def test_a_state_at_the_edge_of_its_range_goes_on_alike_in_every_engine(size):
    cells = [(CELLS + 4 * n, "i", (2**29 + 2**14) * (-1) ** n) for n in range(6)]
    saved = forged((SIZES, "f", size), (SIZES + 4, "f", size), *cells)
    expected = load(DATA, "literal").stream(saved)(IDS[:9])
    for isa in kernel_sets():
        assert load(DATA, isa=isa).stream(saved)(IDS[:9]).tobytes() == expected.tobytes()
