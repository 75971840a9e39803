"""Sampling is in integers, is the same in both engines, and draws what the logits say."""

import numpy as np
import pytest
from hdcc.runtime import HdccError, InputError, load
from hdcc.runtime.format.ir import Opcode
from hdcc.runtime.literal.sampling import split_mix

from ..random_models import random_model

DATA = random_model(3, [Opcode.ATTEND], context=40)
FAST, LITERAL = load(DATA), load(DATA, "literal")


def test_the_generator_is_splitmix64():
    """The first outputs from the seed 0, as its author's code gives them."""
    assert [split_mix(0, n) for n in (1, 2)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_both_engines_pick_the_same_token():
    rng = np.random.default_rng(0)
    for _ in range(1500):
        logits = rng.normal(size=24) * rng.choice([0, 1e-6, 1, 5, 1e4, 1e30])
        logits = np.where(rng.random(24) < 0.1, -np.inf, logits.round(rng.choice([0, 9])))
        sampling = {
            "temperature": rng.choice([0, 1e-9, 0.3, 1, 1000]),
            "top_k": rng.choice([0, 1, 3, 23, 99]),
            "top_p": rng.choice([0, 0.3, 0.95, 1]),
            "seed": int(rng.integers(2**64, dtype=np.uint64)),
        }
        position = int(rng.integers(2**32))
        assert FAST.sample(logits, position, **sampling) == LITERAL.sample(
            logits, position, **sampling
        )


@pytest.mark.parametrize(
    ("sampling", "kept"),
    [({}, 24), ({"top_k": 2}, 2), ({"top_p": 0.8}, 3), ({"top_k": 2, "top_p": 0.6}, 1)],
)
def test_tokens_come_as_often_as_their_chances(sampling, kept):
    chances = 0.5 ** np.arange(1, 25)
    logits = 0.7 * np.log(chances[::-1])
    drawn = [FAST.sample(logits, position, 0.7, **sampling) for position in range(6000)]
    shares = np.bincount(drawn, minlength=24)[::-1] / 6000
    assert not shares[kept:].any()
    assert np.abs(shares[:kept] - chances[:kept] / chances[:kept].sum()).max() < 0.02


def test_generating_is_sampling_each_position_in_turn():
    made = list(FAST.generate([1, 2], 30, temperature=2, seed=5))
    logits = FAST([1, 2, *made])
    assert made == [FAST.sample(logits[at - 1], at, 2, seed=5) for at in range(2, 32)]
    assert made == list(LITERAL.generate([1, 2], 30, temperature=2, seed=5))
    assert made != list(FAST.generate([1, 2], 30, temperature=2, seed=6))
    assert made[9:] == list(FAST.generate([1, 2, *made[:9]], 21, temperature=2, seed=5))
    stop = made[7]
    until = list(FAST.generate([1, 2], 30, temperature=2, seed=5, stop=[99, stop]))
    assert until == made[: made.index(stop)]


def test_a_stream_is_reused_as_far_as_it_agrees(monkeypatch):
    stream, fed, advance = FAST.stream(), [], FAST.engine.advance
    expected = list(FAST.generate([1, 2, 3, 9, 9], 1))
    stream([1, 2, 3, 4, 5, 6])
    monkeypatch.setattr(FAST.engine, "advance", lambda f: (fed.extend(f[0].tokens), advance(f)))
    assert list(FAST.generate([1, 2, 3, 9, 9], 1, stream=stream)) == expected
    assert fed == [9, 9]


def test_the_context_is_never_passed_in_silence():
    with pytest.raises(InputError, match="41 tokens do not fit in the model's context of 40"):
        FAST.generate([1] * 41)
    with pytest.raises(InputError, match="30 so far, and 11 more"):
        FAST.generate([1] * 30, 11)
    made = []
    with pytest.raises(InputError, match="context of 40"):
        made.extend(FAST.generate([1] * 30))
    assert len(made) == 10


@pytest.mark.parametrize(
    "wrong",
    [
        *({"temperature": t} for t in (-1, np.nan, np.inf)),
        *({"top_k": -1}, {"top_k": 1.5}, {"top_p": 1.1}, {"seed": -1}, {"seed": 2**64}),
        {"count": -1},
    ],
)
def test_a_bad_option_is_refused_before_any_token(wrong):
    with pytest.raises(HdccError):
        FAST.generate([1], **wrong)


def test_a_stream_that_is_moved_under_a_generation_is_an_error():
    stream = FAST.stream()
    made = FAST.generate([1, 2], 5, stream=stream)
    next(made)
    stream([3])
    with pytest.raises(HdccError, match="moved by another call"):
        next(made)
