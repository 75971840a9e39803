"""Guesses change the number of passes, and never a reply."""

import pickle
import random

import numpy as np
import pytest
from hdcc.compiler import compile_model
from hdcc.runtime import HdccError, load
from hdcc.runtime.fast.guessing import GuessedPass, Reply
from hdcc.runtime.generation import Request, Scheduler
from hdcc.runtime.generation.speculation import PassCost

from ...csrc.write_hybrid_vectors import hybrid_model
from ...random_models import with_random_draft
from .test_scheduler import SYSTEM, finished

SCHEMA = {"properties": {"a long name": {"type": "integer"}, "another": {"maxLength": 9}}}
SCHEMA |= {"type": "object", "required": ["a long name", "another"]}


@pytest.fixture(scope="module")
def rough(talker_path):
    """The same model at 4 bits, which guesses many of its tokens."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)
        return compile_model(talker_path.parent, weight_bits=4, max_kl=9).data


def waiting_for_memory(model, cost=0.06):
    """A tiny model's passes are timed as a large one's would be."""
    model.pass_cost.record = lambda *_: None
    model.pass_cost.token, model.pass_cost.draft_step = cost, cost / 2
    return model


@pytest.mark.parametrize("seed", range(9))
def test_every_step_is_that_of_plain_decoding(talker, talker_path, rough, seed):
    draw = random.Random(seed)
    source = with_random_draft(talker.data, seed) if seed % 3 == 2 else talker_path
    model = load(source, threads=2, draft=rough if seed % 3 == 1 else True)
    waiting_for_memory(model, draw.choice([0.06, 0.001]))
    scheduler, asked = Scheduler(model, draw.choice([1, 3])), {}
    for _ in range(8):
        prompt = draw.choices(range(4, 260), k=draw.choice([1, 9])) * draw.choice([1, 7])
        options = {"temperature": draw.choice([0, 0, 0.7]), "seed": draw.getrandbits(64)}
        options |= draw.choice([{}, {"repetition_penalty": 1.1}, {"presence_penalty": -2}])
        options |= draw.choice([{}, {"schema": SCHEMA}, {"regex": "(abc|de)+"}, {"stop": "e"}])
        options |= {"logprobs": 1, "receipt": True}
        count = draw.choice([2, 70, 150])
        asked[scheduler.submit(Request.of(model, prompt, count, **options))] = (
            prompt,
            count,
            options,
        )
    steps, plain = finished(scheduler), load(talker_path, draft=False)
    for generation, (prompt, count, options) in asked.items():
        expected = []
        reply = plain.complete(prompt, count, on_step=expected.append, **options)
        assert steps[generation] == expected and generation.receipt() == reply.receipt()
    assert 0 < sum(each.guesses_held for each in asked) < sum(each.guesses for each in asked)


@pytest.mark.parametrize("kind", ["hybrid", "meshes"])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_model_with_a_state_follows_any_branch_without_reading_again(
    kind, threads, compiled_model
):
    """As its own draft, at a temperature, it strays onto the less likely branches."""
    source = hybrid_model() if kind == "hybrid" else compiled_model
    model = waiting_for_memory(load(source, threads=threads, draft=source), 0.002)
    plain, count = load(source, engine="literal"), min(model.context - 3, 90)
    held = 0
    for seed in range(3):
        options = {"temperature": 0.3, "top_k": 3, "seed": seed, "stop": (), "receipt": True}
        stream, other = model.stream(), plain.stream()

        def on_step(_, stream=stream):
            assert not stream.unsettled

        reply = model.complete([1, 2, 3], count, stream=stream, on_step=on_step, **options)
        assert (
            reply.receipt() == plain.complete([1, 2, 3], count, stream=other, **options).receipt()
        )
        assert stream.save() == other.save()
        held += reply.guesses_held
    assert held > count


@pytest.mark.parametrize(
    ("text", "guessed"),
    [
        ([5, 6, 7, 9, 6, 8, 5, 6], [7, 9, 6]),
        ([5, 6, 9, 5, 7, 8, 5], [7, 8, 5]),
        ([9, 9, 9], [9, 9, 9]),
        ([5, 6, 7], []),
    ],
)
def test_lookup_continues_the_longest_and_latest_match(talker, text, guessed):
    stream, logits = talker.stream(), np.empty((4, talker.vocabulary), np.float32)
    stream(text[:-1])
    checked = GuessedPass([Reply(talker.guesser(), stream.cache, text[-1], 3, 0, [])], 1e-4, 1)
    assert checked.guesses == [len(guessed)]
    checked.check(logits)
    rows = [checked.logits(0), *(checked.follow(0, token) for token in guessed)]
    assert np.array_equal(rows, talker([*text, *guessed])[len(text) - 1 :])


def test_text_that_repeats_or_is_forced_takes_few_passes(talker_path):
    model = waiting_for_memory(load(talker_path))
    assert model.complete([5], 200, logit_bias={9: 100}).guesses_held > 170
    assert model.complete([5], regex="The quick brown fox jumps").guesses_held > 20


def test_guessing_fades_where_it_fails_and_under_load(talker_path):
    model, vague = waiting_for_memory(load(talker_path)), {"temperature": 100, "stop": ()}
    assert model.complete(SYSTEM, 300, **vague).guesses < 60
    scheduler = Scheduler(model)
    replies = [scheduler.submit(Request.of(model, SYSTEM, 30, seed=n, **vague)) for n in range(32)]
    finished(scheduler)
    assert sum(reply.guesses for reply in replies) <= len(replies)  # The prompt repeats.


def test_a_tokens_cost_is_learnt_from_passes_despite_a_late_one():
    cost = PassCost()
    for tokens, late in [(1, 0), (5, 0), (1, 9), (4, 0), (2, 0), (8, 0), (1, 0)] * 6:
        cost.record(tokens, 2 * (1 + 0.3 * tokens) + late, 4, 0.8)
    assert (cost.token, cost.draft_step) == pytest.approx((0.3, 0.1))


def test_a_stream_given_to_generate_is_never_ahead_of_it(talker_path):
    model = waiting_for_memory(load(talker_path))
    stream = model.stream()
    for count, _ in enumerate(model.generate([5], 30, logit_bias={9: 100}, stream=stream), 1):
        assert stream.position == count


def test_a_draft_must_suit_the_model(talker_path, rough, causal):
    assert pickle.loads(pickle.dumps(load(talker_path, draft=rough))).draft.data == rough
    with pytest.raises(HdccError, match="this is a mesh"):
        load(causal, draft=rough)
    other = load(rough)
    other.file = type(other.file)(**vars(other.file) | {"tokens": type(other.file.tokens)()})
    with pytest.raises(HdccError, match="token 0 is b'<s>' in the model"):
        load(talker_path, draft=other)
