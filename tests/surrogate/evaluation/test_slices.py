"""What a user would notice: the first token, a long passage, each kind of text, whole replies."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hdcc.compiler import FloatProgram, Mesh
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import Protocol, evaluate, load_host
from hdcc.surrogate.evaluation.replies import repetition
from hdcc.surrogate.evaluation.statistics import median_ratio
from hdcc.surrogate.patching import patched
from hdcc.surrogate.report import render
from hdcc.surrogate.text.corpus import Article

SMALL = Protocol(passages=6, tokens=16, continuations=0, speed=False)


class Faulty(FloatProgram):
    """Half of block 2's true update, which beats skipping, but nonsense at some positions."""

    def __init__(self, host, positions):
        super().__init__(Mesh("bias", {"b": np.zeros(host.width)}, 1.0, blocks=(2, 2)))
        self.host, self.positions = host, positions

    def __call__(self, x):
        run = self.host.start(np.zeros(x.shape[:2], np.int64))
        y = (x + self.host.numpy(run.run(self.host.array(x), 2, 3))) / 2
        y[:, self.positions] *= -1
        return y


def kl_with(host, mesh, tokens):
    """[passages, positions], from the attached model's own forward pass."""

    def logs():
        with torch.no_grad():
            return host.model(torch.tensor(tokens)).logits.double().log_softmax(-1)

    native = logs()
    with patched(host.model, mesh):
        return (native.exp() * (native - logs())).sum(-1).numpy()


@pytest.mark.parametrize(
    ("positions", "worse"), [(slice(0), set()), (slice(128, None), {"long", "recall"})]
)
def test_a_slice_worse_than_skipping_leads_though_the_gate_passes(tiny_host, positions, worse):
    host, protocol = tiny_host("qwen2"), replace(SMALL, gate_kl=99, gate_agreement=0)
    report = evaluate(host, Faulty(host, positions), protocol=protocol)
    assert next(iter(report)) == "verdict" and report["gate"]["passed"]
    assert set(report["verdict"]["worse_than_skipping"]) == worse
    lead = "Worse than skipping" if worse else "Gate passed"
    assert report["verdict"]["summary"].startswith(lead)
    assert render(report).partition("<h2>")[2].startswith(lead)


@pytest.mark.parametrize(("family", "key"), [("qwen2", "first-token"), ("llama", "position-0")])
def test_position_0_is_scored_with_a_bos_and_without(tiny_host, tiny_text, family, key):
    host = tiny_host(family)
    report = evaluate(host, Faulty(host, slice(1)), text=tiny_text, protocol=SMALL)
    assert report["slices"][key]["positions"] == [0, 0]
    assert key in report["verdict"]["worse_than_skipping"]


def test_slices_have_the_figures_of_the_attached_model(tiny_host, files):
    host, mesh = tiny_host("gpt2"), files / "2-2.hdc"
    text = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 300))
    articles = [Article("", "z" * 40), Article("", text)]
    protocol = replace(SMALL, quote_text=True)
    report = evaluate(host, mesh, text=articles, protocol=protocol)
    found = {key: (s["positions"], s["rows"]["joint"]["kl"]) for key, s in report["slices"].items()}
    long = kl_with(host, mesh, [host.encode(text[:224] + text[:32])])
    short = kl_with(host, mesh, report["positions"]["tokens"])
    assert found["long"] == ([128, 223], pytest.approx(long[:, 128:224].mean(), rel=1e-3))
    assert found["recall"] == ([224, 255], pytest.approx(long[:, 224:].mean(), rel=1e-3))
    assert found["short-prompt"] == ([1, 7], pytest.approx(short[:, 1:8].mean(), rel=1e-3))
    written = {key for key, one in report["slices"].items() if one["written_by_model"]}
    assert written == {"prose", "code", "data", "languages"}


def test_the_kinds_of_written_text_make_up_the_whole(chat_folder, files):
    protocol = replace(SMALL, passages=12, long_tokens=0, replies=0)
    report = evaluate(str(chat_folder), files / "2-2.hdc", protocol=protocol, host="transformers")
    kinds = [report["slices"][kind] for kind in ("prose", "code", "data", "languages", "chat")]
    total = sum(kind["passages"] * kind["rows"]["joint"]["kl"] for kind in kinds)
    assert total / 12 == pytest.approx(report["results"]["joint"]["kl"])
    assert "long" not in report["slices"] and report["replies"] is None


def test_replies_are_those_of_generate_and_end_at_any_stop_token(chat_folder, files):
    host, mesh = load_host(str(chat_folder), "transformers"), files / "4-5.hdc"
    protocol = replace(SMALL, slices=False, replies=4, reply_tokens=12)
    replies = evaluate(host, mesh, protocol=protocol)["replies"]

    def generated(request):
        turn = [{"role": "user", "content": request}]
        chat = host.tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt"
        )
        made = host.model.generate(**chat, max_new_tokens=12)[0, chat.input_ids.shape[1] :].tolist()
        ended = made[-1] in host.model.generation_config.eos_token_id
        return host.tokenizer.decode(made[: len(made) - ended]), ended

    endings = set()
    for key, meshes in {"native": [], "joint": [mesh]}.items():
        with patched(host.model, *meshes):
            expected = [generated(each["request"]) for each in replies["requests"]]
        rows = [each["rows"][key] for each in replies["requests"]]
        assert [(row["text"], row["ended"]) for row in rows] == expected
        assert replies["rows"][key]["ended"] == sum(ended for _, ended in expected)
        endings |= {ended for _, ended in expected}
    assert endings == {True, False}


def test_repetition_is_the_share_of_phrases_seen_before():
    assert repetition([]) == repetition([7, 7, 7]) == repetition(range(50)) == 0
    assert repetition([1, 2, 3, 4, 5] * 4 + [1, 2, 3]) == 0.75


def test_a_speed_up_has_the_sign_tests_interval():
    assert median_ratio([2, 4, 6, 8, 10], [2] * 5) == {"ratio": 3, "interval": None}
    assert median_ratio([6, 5, 4, 3, 2, 1], [1] * 6)["interval"] == [1, 6]
    assert median_ratio(range(1, 21), [1] * 20)["interval"] == [6, 15]


def test_blocks_that_do_nothing_give_a_valid_report(tiny_host):
    host = tiny_host()
    for layer in (host.blocks[2].self_attn.o_proj, host.blocks[2].mlp.down_proj):
        layer.weight.zero_()
    nothing = Mesh("bias", {"b": np.zeros(host.width)}, 1.0, blocks=(2, 2))
    report = evaluate(host, nothing, protocol=SMALL)
    assert report["verdict"]["summary"].startswith("Gate passed")
    assert "Gate passed" in render(json.loads(json.dumps(report, allow_nan=False)))


def test_a_model_of_huge_or_broken_logits_is_scored_or_named(tiny_host, tiny_text, files):
    host = tiny_host("qwen2")
    host.model.lm_head.weight *= 1e4
    report = evaluate(host, files / "2-2.hdc", text=tiny_text, protocol=SMALL)
    assert json.loads(json.dumps(report, allow_nan=False))["results"]["joint"]["perplexity"] is None
    host.model.lm_head.weight[5] = np.nan
    texts = {"text": [Article("", "z" * 40)], "train_text": tiny_text}
    with pytest.raises(
        HdccError, match=r"logits of the native model \S+ are not finite in float32$"
    ):
        evaluate(host, files / "2-2.hdc", **texts, protocol=replace(SMALL, slices=False))


@pytest.mark.parametrize(
    ("template", "text", "message"),
    [
        (None, "a-new-word", "turns 'a-new-word' into token 129, but the model has only 128"),
        ("a-new-word{{ messages[0].content }}", "", "turns 'a-new-word' into token 129"),
        ("{{ raise_exception('no system turn') }}", "", "refuses a chat: no system turn"),
        ("{{ '' }}", "", "refuses a chat: it gives no text"),
    ],
)
def test_a_tokenizer_that_does_not_suit_its_model_is_named(
    tiny_host, tiny_text, files, template, text, message
):
    host, articles = tiny_host(), [Article("", text + "z" * 20)]
    host.tokenizer.add_tokens(
        [f"<spare{n}>" for n in range(129 - len(host.tokenizer))] + ["a-new-word"]
    )
    host.tokenizer.chat_template = template
    options = {"train_text": tiny_text, "protocol": replace(SMALL, slices=False)}
    with pytest.raises(HdccError, match=message):
        evaluate(host, files / "2-2.hdc", text=articles, **options)
