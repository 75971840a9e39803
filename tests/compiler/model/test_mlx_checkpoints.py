"""Checkpoints that mlx-lm converted, against its own logits."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from hdcc.compiler import compile_model
from hdcc.compiler.model.mlx import BITS, Scheme
from hdcc.compiler.model.native import NativeModel
from hdcc.runtime import HdccError, load
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from safetensors.numpy import load_file, save_file

from ...checkpoints import (
    VOCABULARY,
    byte_tokenizer,
    edit_settings,
    floating,
    kl,
    saved,
    tiny_model,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=24)
WIDE = {"hidden_size": 64, "intermediate_size": 128}
TIED = {"tie_word_embeddings": True}
FAMILIES = {
    "llama": (WIDE | TIED, {}),
    "mistral": (WIDE | {"sliding_window": None}, {}),
    "qwen2": (WIDE, {}),
    "qwen3": (WIDE | {"head_dim": 16}, {}),
    "qwen3_5_text": (WIDE, {"model_type": "qwen3_5", "full_attention_interval": 2}),
    "gemma3_text": (
        WIDE | {"head_dim": 16, "sliding_window_pattern": 2},
        {"sliding_window_pattern": 2},
    ),
    "mixtral": (WIDE | {"rope_theta": 10_000.0}, {}),
    "qwen3_moe": (
        WIDE | {"head_dim": 16, "moe_intermediate_size": 64},
        {"num_experts": 5, "rope_theta": 1e4},
    ),
    "granitemoe": (WIDE, {}),
    "gpt2": ({"n_embd": 64}, {"n_ctx": 96}),
    "gpt_neox": (
        {"hidden_size": 64, "intermediate_size": 256, "hidden_act": "gelu_new"},
        {"rotary_emb_base": 10_000, "rotary_pct": 0.25},
    ),
}
"""The settings, and what published checkpoints have for mlx-lm that transformers does not write."""


def source(family, folder):
    settings, published = FAMILIES[family]
    saved(tiny_model(family, **settings), folder, byte_tokenizer())
    rope = {} if "gpt" in family or "3_" in family else {"rope_theta": 10_000.0}
    edit_settings(folder, **rope, **published)
    if family == "gpt2":
        tensors = load_file(path := folder / "model.safetensors")
        save_file({name.removeprefix("transformer."): t for name, t in tensors.items()}, path)
    return folder


def mixed(path, module):
    """Some matrices stay floating, and others have bits and groups of their own."""
    if path.endswith(("down_proj", "c_fc", "dense")):
        return {"bits": 6, "group_size": 32}
    return not path.endswith(("o_proj", "in_proj_a"))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_of_mlx(family, tmp_path):
    """These are the steps of `convert`, which keep the model: mlx-lm cannot load its own GPT-2."""
    model, config = load_model(source(family, tmp_path / "source"))
    model, config = quantize_model(model, config, 64, 4, quant_predicate=mixed)
    save_model(tmp_path / "mlx", model)
    save_config(config, tmp_path / "mlx/config.json")
    expected = np.array(model(mx.array(IDS[None]))[0])
    np.testing.assert_allclose(floating(tmp_path / "mlx", IDS), expected, atol=2e-4)


@pytest.mark.parametrize("quantised", [True, False])
def test_a_published_qwen_in_bfloat16_compiles_as_mlx_converts_it(quantised, tmp_path):
    folder, converted = source("qwen3_5_text", tmp_path / "source"), tmp_path / "mlx"
    text = json.loads((folder / "config.json").read_text()) | {"model_type": "qwen3_5_text"}
    text |= {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    whole = {"model_type": "qwen3_5", "text_config": text, "vision_config": {"depth": 1}}
    (folder / "config.json").write_text(json.dumps(whole))
    mlx_lm.convert(str(folder), str(converted), quantised, dtype="bfloat16")
    model, _ = load_model(converted)
    model.set_dtype(mx.float32)
    compiled = load(compile_model(converted).data)
    assert kl(np.array(model(mx.array(IDS[None]))[0]), compiled(IDS)) < 5e-3
    assert NativeModel(converted).needs_mlx and not NativeModel(folder).needs_mlx
    assert compiled.provenance.get("checkpoint_bits") == ([4] if quantised else None)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("group", [32, 64, 128])
def test_each_scheme_unpacks_as_mlx_does(bits, group):
    packed = mx.quantize(mx.random.normal((5, 384), key=mx.random.key(0)), group, bits)
    expected = np.array(mx.dequantize(*packed, group, bits))
    found = Scheme(bits, group).unpacked(*map(np.array, packed))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.fixture
def quantised(tmp_path):
    mlx_lm.convert(str(source("llama", tmp_path / "source")), str(tmp_path / "mlx"), True)
    return tmp_path / "mlx"


def test_slices_of_a_quantised_vocabulary_are_read_alone(quantised, monkeypatch):
    whole = floating(quantised, IDS)
    monkeypatch.setattr("hdcc.compiler.model.native.SLICE_ROWS", 100)
    np.testing.assert_allclose(floating(quantised, IDS), whole, atol=1e-5)


def test_other_schemes_and_settings_that_disagree_are_refused_by_name(quantised):
    usual = {"bits": 4, "group_size": 64}
    for given, other, message in [
        (usual | {"mode": "mxfp4"}, {}, "quantization.mode is 'mxfp4': .* and MLX's affine"),
        (usual | {"lm_head": {"mode": "nvfp4"}}, {}, "quantization.lm_head.mode is 'nvfp4'"),
        (usual | {"bits": 7}, {}, "bits is 7: MLX has 2, 3"),
        (usual | {"bits": 8}, {}, "that is not 8 bits in groups of 64"),
        (usual | {"group_size": 32}, {}, "that is not 4 bits in groups of 32"),
        (usual | {"rotation": "hadamard"}, {}, "quantization.rotation"),
        (None, {"quant_method": "gptq"}, "quantised by gptq"),
        (None, None, "holds U32"),
    ]:
        edit_settings(quantised, quantization=given, quantization_config=other)
        with pytest.raises(HdccError, match=message):
            compile_model(quantised)


def test_a_matrix_without_its_biases_is_refused(quantised):
    tensors = load_file(path := quantised / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.biases"]
    save_file(tensors, path)
    with pytest.raises(HdccError, match=r"lacks the tensor layers.1.mlp.up_proj.biases"):
        compile_model(quantised)
