"""Whole models, made to fit a size or to pass a gate."""

import re

import numpy as np
import pytest
from hdcc.compiler import compile_model, disk_cache
from hdcc.compiler.model import quantiser
from hdcc.compiler.sizing import Gate, Sizer, compile_within, pipeline
from hdcc.runtime import HdccError, load

from ...checkpoints import VOCABULARY, byte_tokenizer, kl, logits_of, saved, tiny_model

IDS = np.random.default_rng(0).integers(VOCABULARY, size=48)
PASSAGES = np.random.default_rng(0).integers(VOCABULARY, size=(16, 48))
"""In a single one, Gemma's padding token, whose embedding is zero, would decide the KL."""
ODD = {"hidden_size": 75, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 10}
FAMILIES = {
    "llama": ODD | {"intermediate_size": 131, "tie_word_embeddings": True},
    "gemma3_text": {"head_dim": 20, "sliding_window": 9},
    "gpt2": {},
    "gpt_neox": {"rotary_pct": 0.5},
}


@pytest.fixture(autouse=True)
def short_passages(monkeypatch):
    monkeypatch.setattr(pipeline, "PASSAGE_TOKENS", 48)
    monkeypatch.setattr(pipeline, "VALIDATION_TOKENS", 1024)
    monkeypatch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A model and its folder. A quarter of its neurons do nearly all of their work."""
    model = tiny_model(depth=3, hidden_size=64, intermediate_size=256)
    for block in model.model.layers:
        block.mlp.down_proj.weight.data[:, np.arange(256) % 4 > 0] /= 30
    return model, saved(model, tmp_path_factory.mktemp("uneven"), byte_tokenizer())


@pytest.mark.parametrize("family", FAMILIES)
def test_no_size_is_passed_and_more_bytes_give_less_error(family, tmp_path):
    model = tiny_model(family, **FAMILIES[family])
    folder, kls = saved(model, tmp_path / "model", byte_tokenizer()), []
    overheads = Sizer(folder, "1GB").overheads
    for size in overheads.uniform(2), overheads.uniform(5), 10**9:
        compiled = Sizer(folder, size, effort=0.05).run(tmp_path)
        assert 0.8 * min(size, overheads.uniform(8)) < len(compiled.data) <= size
        found = load(compiled.data)
        kls.append(np.mean([kl(logits_of(model, ids), found(ids)) for ids in PASSAGES]))
    assert kls[2] < min(kls[1] / 3, 2e-3)
    assert kls[1] < kls[0] / 10


def test_a_plan_beats_the_same_bits_throughout_and_both_engines_run_it(uneven):
    model, folder = uneven
    plain = compile_model(folder, weight_bits=4, max_kl=10)
    planned = compile_within(folder, len(plain.data), effort=0.1, meshes=False)
    assert len(planned.data) <= len(plain.data)
    assert len(planned.report["precision"]["rows"]["block 1 up"]) > 1
    found, expected = load(planned.data)(IDS), logits_of(model, IDS)
    assert kl(expected, found) < 0.6 * kl(expected, load(plain.data)(IDS))
    assert load(planned.data, "literal")(IDS).tobytes() == found.tobytes()
    [attempt] = planned.report["attempts"]
    assert 0.5 < attempt["kl"] / attempt["predicted_kl"] < 2


def test_a_size_that_cannot_be_met_is_refused_with_one_that_can(uneven):
    with pytest.raises(HdccError, match=r"--size is 1,000 bytes, and .* needs at least") as refusal:
        Sizer(uneven[1], "1kB")
    least = int(re.search(r"at least ([0-9,]+) bytes", str(refusal.value))[1].replace(",", ""))
    assert Sizer(uneven[1], least).goal == least
    with pytest.raises(HdccError, match="needs at least"):
        Sizer(uneven[1], least - 1)


def test_the_smallest_that_passes_a_gate(uneven, tmp_path):
    loose, strict = (
        Sizer(uneven[1], Gate(limit, 0), effort=0.05, meshes=False).run(tmp_path).report
        for limit in (0.05, 0.005)
    )
    assert loose["bytes"] < strict["bytes"]
    assert 0.02 < loose["probes"]["kl"] <= 0.05
    assert 0.002 < strict["probes"]["kl"] <= 0.005
    with pytest.raises(HdccError, match="no size is sure to pass the gate of KL 0 "):
        Sizer(uneven[1], Gate(0, 0), effort=0.05, meshes=False).run(tmp_path)


def test_a_stopped_run_resumes_to_the_same_bytes(uneven, tmp_path, monkeypatch):
    whole, rounded = compile_within(uneven[1], "130kB", effort=0.05), []
    block_quantiser = quantiser.BlockQuantiser

    def stopping_once(plan, index, *others):
        rounded.extend([index] if plan.sensitivities else [])
        if rounded == [0, 1, 2]:
            raise KeyboardInterrupt
        return block_quantiser(plan, index, *others)

    monkeypatch.setattr(quantiser, "BlockQuantiser", stopping_once)
    monkeypatch.setattr(disk_cache, "SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(KeyboardInterrupt):
        Sizer(uneven[1], "130kB", effort=0.05).run(tmp_path)
    monkeypatch.setattr(pipeline, "written_by", None)
    monkeypatch.setattr("hdcc.compiler.sizing.sensitivity.BlockGradients", None)
    assert Sizer(uneven[1], "130kB", effort=0.05).run(tmp_path).data == whole.data
    assert [bool(attempt["meshes"]) for attempt in whole.report["attempts"]] == [False, True]
    assert rounded == [0, 1, 2, 2, 0, 1, 2]


def test_a_matrix_of_zeros_is_rounded_like_any_other(tmp_path):
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data[:] = 0
    model.model.layers[1].self_attn.v_proj.weight.data[:] = 0
    compiled = compile_within(saved(model, tmp_path), "1MB", effort=0.02)
    assert kl(logits_of(model, IDS), load(compiled.data)(IDS)) < 2e-3
