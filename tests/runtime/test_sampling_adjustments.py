"""Masks, biases, penalties, min-p, log-probabilities and stop strings, as the engines take them."""

import random

import numpy as np
import pytest
from hdcc.runtime import HdccError, InputError, load
from hdcc.runtime.fast.native import kernel_sets
from hdcc.runtime.fast.stops import find_stop
from hdcc.runtime.feeds import Sampling
from hdcc.runtime.format.model_file import Role, encode_model

from ..random_models import StageBuilder, matrix_stages

VOCABULARY = 1003


def engines_for(vocabulary):
    """The literal engine, then the fast one with each kernel set."""
    entry = StageBuilder(0, 4, 8)
    entry.header = 0, 40
    entry.q64(4)
    slices = [min(4096, vocabulary - first) for first in range(0, vocabulary, 4096)]
    stages = [entry.stage(Role.ENTRY), *matrix_stages(Role.HEAD, 0, 4, slices, 8)]
    data = encode_model(stages, vocabulary, 8, {})
    fast = [load(data, isa=isa, threads=1).engine for isa in kernel_sets()]
    return [load(data, "literal").engine, *fast]


ENGINES = engines_for(VOCABULARY)
both_engines = pytest.mark.parametrize("engine", ENGINES[:2], ids=["literal", "fast"])


def as_logits(values):
    return (np.rint(np.asarray(values, float) * 2**24) / 2**24).astype(np.float32)


def starting_with(*values):
    return as_logits([*values, *[-np.inf] * (VOCABULARY - len(values))])


def as_mask(allowed):
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)


def drawn_logits(rng):
    logits = rng.normal(size=VOCABULARY) * rng.choice([0, 1e-6, 0.2, 3, 3, 1e4, 1e30])
    logits = logits.round(rng.choice([0, 9])) + rng.choice([0, 0, -40, 1e5, -1e20])
    logits[rng.random(VOCABULARY) < rng.choice([0, 0, 0.1, 0.99])] = -np.inf
    logits[0] = max(logits[0], -1e30)
    return as_logits(logits)


def test_every_engine_picks_the_same_token_with_any_adjustments():
    rng, picked = np.random.default_rng(0), set()

    def pick(*choices):
        return int(rng.choice(choices))

    for position in range(1200):
        logits, most = drawn_logits(rng), 2**31 - 1
        biased = rng.integers(1, VOCABULARY, pick(0, 0, 3, 200)).tolist()
        sampling = Sampling(
            temperature=pick(0, 1, 20000, 65536, 65536, 2**32 - 1),
            top_k=pick(0, 0, 0, 1, 5, 8, 9, 500),
            top_p=pick(0, 0, 1, 20000, 62000),
            seed=position,
            min_p=pick(0, 0, 1, 3000, 65535, 65536, 2**32 - 1),
            repetition_penalty=pick(0, 65536, 1, 40000, 72090, 2**32 - 1),
            presence_penalty=pick(0, 0, 30000, -90000, most, -most),
            frequency_penalty=pick(0, 0, 7, 30000, -9000, most, -most),
            logit_bias=tuple((t, pick(1, 200000, -70000, most, -most, -most - 1)) for t in biased),
        )
        history = rng.integers(pick(3, VOCABULARY), size=pick(0, 1, 60, 400), dtype=np.uint32)
        allowed = rng.random(VOCABULARY) < rng.choice([0.003, 0.5, 1])
        allowed[0] = True
        given = history, pick(0, 30, 999), as_mask(allowed) if position % 2 else None
        tokens = {engine.sample(logits, sampling, position, *given) for engine in ENGINES}
        assert len(tokens) == 1, (position, sampling)
        picked |= tokens
    assert len(picked) > 300


@both_engines
@pytest.mark.parametrize("temperature", [0, 1, 1000])
@pytest.mark.parametrize("level", [0, -1e30])
def test_a_masked_token_is_never_sampled(engine, temperature, level):
    kept, logits = [5, 700, 1002], as_logits(np.full(VOCABULARY, level))
    allowed = np.isin(np.arange(VOCABULARY), kept)
    bans = dict.fromkeys(np.flatnonzero(~allowed).tolist(), -np.inf)
    ways = [
        (logits, Sampling.of(temperature, logit_bias={0: 100}), as_mask(allowed)),
        (np.where(allowed, logits, np.float32(-np.inf)), Sampling.of(temperature, 40), None),
        (logits, Sampling.of(temperature, logit_bias=bans), None),
    ]
    for row, sampling, mask in ways:
        drawn = {engine.sample(row, sampling, position, mask=mask) for position in range(25)}
        assert drawn == set(kept if temperature else kept[:1])


@both_engines
def test_a_mask_that_allows_nothing_is_an_error(engine):
    beyond = np.arange(1024) >= VOCABULARY
    for logits, mask in (starting_with(), None), (starting_with(1), as_mask(beyond)):
        with pytest.raises(InputError, match="every token is masked"):
            engine.sample(logits, Sampling.of(1), 0, mask=mask)


@both_engines
def test_what_lies_outside_the_vocabulary_is_refused(engine):
    logits, history = starting_with(1), np.array([VOCABULARY], np.uint32)
    with pytest.raises(InputError, match="32 32-bit words"):
        engine.sample(logits, Sampling(), 0, mask=np.ones(31, np.int32))
    with pytest.raises(InputError, match="vocabulary"):
        engine.sample(logits, Sampling.of(logit_bias={VOCABULARY: 1}), 0)
    with pytest.raises(InputError, match="vocabulary"):
        engine.sample(logits, Sampling.of(presence_penalty=1), 1, history)
    with pytest.raises(InputError, match="vocabulary"):
        engine.log_probabilities(logits, VOCABULARY, 0)


def test_tokens_come_as_often_as_the_real_formulas_say():
    """The prompt is [0, 1], and the reply so far [2, 3, 3]. Min-p drops only the last token."""
    logits, history = starting_with(2, -0.5, 1.5, 2, 0, -3), np.array([0, 1, 2, 3, 3], np.uint32)
    sampling = Sampling.of(0.8, None, None, 0, 0.05, 2, 0.25, 0.5, {4: 0.5, 2: 1})
    adjusted = np.array([2 / 2, -0.5 * 2, (1.5 + 1) / 2 - 0.25 - 0.5, 2 / 2 - 0.25 - 2 * 0.5, 0.5])
    chances = np.exp(adjusted / 0.8) / np.exp(adjusted / 0.8).sum()
    drawn = [ENGINES[1].sample(logits, sampling, at, history, 2) for at in range(20_000)]
    assert np.abs(np.bincount(drawn) / len(drawn) - chances).max() < 0.008


@pytest.mark.parametrize(
    "wrong",
    [
        *({"min_p": -0.1}, {"min_p": 1.1}, {"temperature": "1"}, {"presence_penalty": np.nan}),
        *({"repetition_penalty": 0}, {"repetition_penalty": -1}, {"frequency_penalty": np.inf}),
        *({"logit_bias": bias} for bias in ([1], {"1": 1}, {-1: 1}, {1: np.inf}, {1: None})),
    ],
)
def test_a_bad_setting_is_refused(wrong):
    with pytest.raises(HdccError):
        Sampling.of(**wrong)


def test_every_engine_gives_the_same_log_probabilities():
    rng = np.random.default_rng(1)
    for _ in range(300):
        given = drawn_logits(rng), int(rng.integers(VOCABULARY)), rng.choice([0, 1, 7, 8, 20, 2000])
        expected, *others = (engine.log_probabilities(*given) for engine in ENGINES)
        assert others == [expected] * len(others)


def test_log_probabilities_are_near_those_of_float64():
    """A token far above all the rest is the hard case: each of them alone weighs almost nothing."""
    rng, size = np.random.default_rng(2), 1 << 18
    fast = engines_for(size)[1]
    for spread, lead in (
        (0, 0),
        (1e-4, 0),
        (0.03, 0),
        (3, 0),
        (1000, 0),
        (0, 12),
        (0, 19.5),
        (0, 30),
    ):
        logits = as_logits(rng.normal(size=size) * spread + (np.arange(size) == 9) * lead)
        exact = logits - np.float64(logits.max())
        exact -= np.log(np.exp(exact).sum())
        chosen, top = fast.log_probabilities(logits, int(logits.argmin()), 5)
        assert [token for token, _ in top] == np.argsort(-logits, kind="stable")[:5].tolist()
        for token, value in [(logits.argmin(), chosen), *top]:
            assert value <= 0 and abs(value / 2**24 - exact[token]) < 5e-4


def test_a_stop_string_is_found_however_the_reply_is_cut_into_tokens():
    draw, stopped = random.Random(0), 0
    for _ in range(1500):
        reply, *stops = (
            bytes(draw.choices(b"a\0\xc3", k=draw.randrange(most))) for most in (25, 6, 6, 6)
        )
        matches = [(reply.find(s) + len(s), reply.find(s), s) for s in stops if s and s in reply]
        _, start, expected = min(matches, default=(0, len(reply), None))
        shown, given, found = 0, 0, None
        while given < len(reply) and not found:
            given += draw.randint(1, 4)
            more, index = find_stop(reply[shown:given], stops)
            shown, found = shown + more, None if index is None else stops[index]
            assert found or not any(s.startswith(reply[shown - 1 : given]) for s in stops if more)
        assert found == expected and (shown == start or not found)
        stopped += bool(found)
    assert 300 < stopped < 1400
