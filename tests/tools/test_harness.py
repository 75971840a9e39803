"""The adapter in the real lm-evaluation-harness, beside the harness's own transformers model."""

import json

import pytest
from hdcc.compiler import compile_model
from hdcc.runtime import HdccError, load
from hdcc.tools.harness import HarnessModel
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from ..checkpoints import byte_tokenizer, saved, tiny_model

LONG = "The tide came in, and the tide went out again. " * 5
"""Longer than the context, at one token a byte."""


@pytest.fixture(scope="module")
def path(tiny_checkpoint, tmp_path_factory):
    """At 16 bits, so that its scores and its greedy text are those of the floating model."""
    path = tmp_path_factory.mktemp("harness") / "model.hdc"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)
        compile_model(tiny_checkpoint, weight_bits=16, operand_bits=16).save(path)
    return path


@pytest.fixture
def ours(path):
    return HarnessModel(path, threads=1)


@pytest.fixture(scope="module")
def theirs(tiny_checkpoint):
    return HFLM(str(tiny_checkpoint), device="cpu", dtype="float32")


def asked(model, kind, *requests):
    return getattr(model, kind)([Instance(kind, {}, request, 0) for request in requests])


def test_log_likelihoods_are_those_of_transformers(ours, theirs, caplog):
    starts = [(start, {"max_gen_toks": 1}) for start in "abcdefgh"]
    greedy = zip("abcdefgh", asked(ours, "generate_until", *starts), strict=True)
    pairs = [("The tide", " rose"), ("", "Snow"), ("The tide ", "fell"), ("<s>The", " 潮"), *greedy]
    pairs = [pair for pair in pairs if pair[1]] + [(LONG, " Again"), ("The tide", " rose")]
    found, expected = (asked(model, "loglikelihood", *pairs) for model in (ours, theirs))
    assert [score for score, _ in found] == pytest.approx([s for s, _ in expected], abs=0.05)
    assert [top for _, top in found] == [top for _, top in expected]
    assert {top for _, top in found} == {True, False}
    assert f"1 of {len(pairs)} requests lose their start" in caplog.text

    texts = [(LONG,), ("Snow",)]
    found, expected = (asked(model, "loglikelihood_rolling", *texts) for model in (ours, theirs))
    assert found == pytest.approx(expected, rel=1e-3)


def test_a_shared_start_is_computed_once_and_changes_no_bit(ours, path, monkeypatch):
    shots = LONG[:60]
    pairs = [(f"{shots}{question}?", answer) for answer in (" yes", " no") for question in "AB"]
    alone = [asked(HarnessModel(load(path)), "loglikelihood", pair)[0] for pair in pairs]
    fed, advance = [], ours.model.engine.advance

    def counting(feeds):
        fed.extend(len(feed.tokens) for feed in feeds)
        advance(feeds)

    monkeypatch.setattr(ours.model.engine, "advance", counting)
    assert asked(ours, "loglikelihood", *pairs) == alone
    assert sum(fed) == len("<") + len(shots) + 2 * len("A" + " yes" + " no")


def test_a_carried_state_goes_back_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)
    folder = saved(tiny_model("qwen3_5_text"), tmp_path, byte_tokenizer())
    model = load(compile_model(folder, max_kl=1).data, threads=1)
    pairs = [(f"Tide {question}?", answer) for answer in (" yes", " no") for question in "ABC"]
    alone = [asked(HarnessModel(model), "loglikelihood", pair)[0] for pair in pairs]
    assert asked(HarnessModel(model), "loglikelihood", *pairs) == alone


def test_generation_stops_where_that_of_transformers_does(ours, theirs):
    (free,) = asked(theirs, "generate_until", ("The tide", {"max_gen_toks": 24}))
    stop = next(letter for letter in free[4:] if letter.isascii() and letter not in free[:4])
    requests = [
        ("The tide", {"max_gen_toks": 24, "until": ["never", stop]}),
        ("The tide", {"max_new_tokens": 24, "until": "never", "do_sample": False}),
        (LONG, {"max_gen_toks": 6}),
    ]
    found = asked(ours, "generate_until", *requests)
    assert found == asked(theirs, "generate_until", *requests)
    assert found[:2] == [free.partition(stop)[0], free]


def test_repeats_are_sampled_anew_and_a_run_can_be_repeated(path):
    requests = [("The", {"max_gen_toks": 8, "temperature": 1.0, "top_k": 50})] * 3
    first, again = (asked(HarnessModel(path), "generate_until", *requests) for _ in range(2))
    assert first == again and len(set(first)) == 3


def test_what_cannot_be_done_is_refused(ours, path):
    with pytest.raises(HdccError, match="num_beams=4"):
        asked(ours, "generate_until", ("The", {"max_gen_toks": 2, "num_beams": 4}))
    with pytest.raises(HdccError, match="256 tokens after a prompt, in a context of 96"):
        asked(ours, "generate_until", ("The", {}))
    with pytest.raises(HdccError, match="from 2 to 96"):
        HarnessModel(path, max_length=97)


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ m.content | trim }}"])
@pytest.mark.parametrize("reply", [True, False])
def test_chats_are_spelled_as_transformers_spells_them(ours, theirs, monkeypatch, content, reply):
    ours.model.text.template = ours.chat_template().replace("{{ m.content }}", content)
    monkeypatch.setattr(theirs.tokenizer, "chat_template", ours.model.text.template)
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Since "}]
    assert ours.apply_chat_template(chat, reply) == theirs.apply_chat_template(chat, reply)


def test_the_harness_scores_a_local_task_by_the_name_hdcc(path, theirs, tmp_path):
    rows = [{"q": f"{n}+1?", "choices": [str(n + 1), str(n), "a"], "label": 0} for n in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "fewshot_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    options = {"num_fewshot": 1, "apply_chat_template": True, "bootstrap_iters": 0}
    options |= {"task_manager": TaskManager(include_defaults=False), "batch_size": 8}
    found = simple_evaluate("hdcc", f"pretrained={path},threads=1", [dict(task)], **options)
    expected = simple_evaluate(theirs, tasks=[dict(task)], **options)
    assert found["results"] == expected["results"]
    assert found["config"]["model_sha"] == load(path).digest
    for one, other in zip(found["samples"]["sums"], expected["samples"]["sums"], strict=True):
        assert one["arguments"] == other["arguments"]
        scores = [[score for score, _ in each["filtered_resps"]] for each in (one, other)]
        assert scores[0] == pytest.approx(scores[1], abs=0.05)


def test_a_file_whose_tokenizer_names_no_end_token_uses_its_stop_token(path):
    model = load(path)
    expected = HarnessModel(model, trust_remote_code=True).eot_token_id
    model.text.special_tokens = {}
    assert HarnessModel(model).eot_token_id == HarnessModel(model).prefix_token_id == expected
    assert asked(HarnessModel(model), "loglikelihood_rolling", ("abc",))[0] < 0


def test_a_refused_system_message_is_left_out_and_variables_reach_the_template(path):
    ours = HarnessModel(path, enable_thinking=False)
    ours.model.text.template = (
        "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}"
        "{% endfor %}{{ enable_thinking }}"
    )
    chat = [{"role": "system", "content": "rules"}, {"role": "user", "content": "hi"}]
    assert ours.apply_chat_template(chat) == "hiFalse"


def test_the_authors_penalty_counts_unless_the_task_has_its_own(ours, theirs, monkeypatch):
    request = ("abab", {"max_gen_toks": 40})
    plain = asked(ours, "generate_until", request)
    ours.model.text.sampling = {"repetition_penalty": 1.5, "temperature": 0.7}
    monkeypatch.setattr(theirs.model.generation_config, "repetition_penalty", 1.5)
    assert (
        asked(ours, "generate_until", request) == asked(theirs, "generate_until", request) != plain
    )
    assert asked(ours, "generate_until", ("abab", request[1] | {"repetition_penalty": 1})) == plain
