"""Each family and each of its switches, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from hdcc.compiler import compile_model
from hdcc.compiler.model.native import NativeModel
from hdcc.runtime import HdccError, load
from safetensors.torch import load_file, save_file

from ...checkpoints import VOCABULARY, edit_settings, floating, kl, logits_of, saved, tiny_model

IDS = np.random.default_rng(0).integers(VOCABULARY, size=96)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
LINEAR = {"rope_type": "linear", "factor": 4.0}
GEMMA = {"head_dim": 20, "sliding_window": 9, "query_pre_attn_scalar": 7, "depth": 3}


def rope(base=500.0, **scaling):
    return {"rope_parameters": {"rope_theta": base, "rope_type": "default", **scaling}}


CASES = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-odd-widths": (
        "llama",
        {"hidden_size": 75, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 10,
         "intermediate_size": 131, "tie_word_embeddings": True},
    ),
    "llama-linear": ("llama", rope(**LINEAR)),
    "llama-llama3": ("llama", rope(**LLAMA3)),
    "llama-relu": ("llama", {"hidden_act": "relu", "num_key_value_heads": 4}),
    "mistral": ("mistral", {"sliding_window": 11, "head_dim": 16}),
    "mistral-no-window": ("mistral", {"sliding_window": None, "hidden_act": "quick_gelu"}),
    "ministral": (
        "ministral",
        {"sliding_window": 5, "head_dim": 16,
         "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2-windows": (
        "qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen2-yarn": ("qwen2", rope(**YARN)),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-yarn": (
        "qwen3",
        {"head_dim": 16, "attention_bias": True,
         **rope(**YARN, beta_fast=4, truncate=False, mscale=2.0, mscale_all_dim=0.5)},
    ),
    "qwen3.5": ("qwen3_5_text", {"depth": 4, "full_attention_interval": 4}),
    "qwen3.5-switches": (
        "qwen3_5_text",
        {"layer_types": ["full_attention", "linear_attention"], "attention_bias": True,
         "tie_word_embeddings": True, "linear_conv_kernel_dim": 2, "linear_num_key_heads": 4,
         "linear_key_head_dim": 7, "linear_value_head_dim": 70, "hidden_act": "gelu",
         **rope(**YARN, partial_rotary_factor=0.5, mrope_section=[2, 1, 1])},
    ),
    "qwen3.5-one-tap": ("qwen3_5_text", {"linear_conv_kernel_dim": 1}),
    "gemma3": ("gemma3_text", GEMMA | {"sliding_window_pattern": 2, "rope_scaling": LINEAR}),
    "gemma3-limited": ("gemma3_text", GEMMA | {"final_logit_softcapping": 2.0}),
    "gemma4": ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4-small": (
        "gemma4_text",
        {"depth": 4, "layer_types": ["sliding_attention", "full_attention"] * 2,
         "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 12, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2,
         "moe_intermediate_size": 24},
    ),
    "granite": ("granite", {"tie_word_embeddings": True, "mlp_bias": True}),
    "granite-experts": ("granitemoe", {}),
    "granite4": (
        "granitemoehybrid",
        {"layer_types": ["attention"] * 2, "position_embedding_type": "rope",
         "num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "granite4-mamba": ("granitemoehybrid", {}),
    "granite4-switches": (
        "granitemoehybrid",
        {"num_local_experts": 0, "mamba_n_groups": 2, "mamba_conv_bias": False,
         "mamba_proj_bias": True, "mamba_d_conv": 2},
    ),
    "gpt-oss": ("gpt_oss", {}),
    "lfm2": ("lfm2", {}),
    "lfm2-switches": ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "mixtral": ("mixtral", {"sliding_window": 11}),
    "phi3": ("phi3", {"sliding_window": 11}),
    "phi4-mini": (
        "phi3",
        {"context": 400, "original_max_position_embeddings": 96, "tie_word_embeddings": True,
         **rope(rope_type="longrope", partial_rotary_factor=0.5, short_factor=[1, 1.5, 2],
                long_factor=[2, 4, 9])},
    ),
    "qwen3-experts": ("qwen3_moe", {}),
    "qwen3-some-experts": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "qwen3.5-experts": ("qwen3_5_moe_text", {}),
    "smollm3": ("smollm3", {"use_sliding_window": True, "sliding_window": 7}),
    "gpt2": ("gpt2", {}),
    "gpt2-switches": (
        "gpt2",
        {"n_inner": 50, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    ),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
    "neox": ("gpt_neox", rope(partial_rotary_factor=0.5)),
    "neox-in-series": (
        "gpt_neox",
        {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True,
         **rope(**YARN, partial_rotary_factor=1.0)},
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_the_floating_and_the_integer_model_are_those_of_transformers(case, tmp_path):
    model = tiny_model(CASES[case][0], **CASES[case][1])
    expected, folder = logits_of(model, IDS), saved(model, tmp_path)
    np.testing.assert_allclose(floating(folder, IDS), expected, atol=2e-4)
    assert kl(expected, load(compile_model(folder).data)(IDS)) < 5e-3
    wide = load(compile_model(folder, weight_bits=16, operand_bits=16).data)(IDS)
    # One token that goes to another expert weighs much among so few.
    assert kl(expected, wide) < (2e-4 if NativeModel(folder).architecture.mixture else 5e-5)


@pytest.mark.parametrize(
    ("case", "older"),
    [
        ("llama-llama3", {"rope_theta": 500, "rope_scaling": LLAMA3}),
        ("llama-linear", {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4}}),
        ("qwen2-yarn", {"rope_theta": 500.0, "rope_scaling": YARN}),
        ("qwen2-windows", {"rope_scaling": None}),
        ("neox", {"rotary_emb_base": 500, "rotary_pct": 0.5}),
        (
            "gemma3",
            {"rope_local_base_freq": 1e4, "rope_scaling": LINEAR, "sliding_window_pattern": 2},
        ),
    ],
)
def test_the_settings_of_transformers_4_mean_the_same(case, older, tmp_path):
    model = tiny_model(CASES[case][0], **CASES[case][1])
    edit_settings(saved(model, tmp_path), without=("rope_parameters", "layer_types"), **older)
    np.testing.assert_allclose(floating(tmp_path, IDS), logits_of(model, IDS), atol=2e-4)


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("llama", {"rope_interleaved": True, "unsloth_fixed": True}, None),
        ("llama", {"sliding_window": 3, "auto_map": {"AutoConfig": "own.Config"}}, None),
        ("llama", {"partial_rotary_factor": 0.5}, ["rope_parameters.partial_rotary_factor"]),
        ("qwen3-yarn", {"rope_scaling": YARN | {"attn_factor": 0.88}},
         ["rope_parameters.attn_factor"]),
        ("qwen2-yarn", {"original_max_position_embeddings": 12}, []),
        ("qwen2-windows", {"use_sliding_window": True, "max_window_layers": 0}, []),
        ("ministral", {"model_type": "mistral"}, []),
        ("qwen3.5", {"output_gate_type": "sigmoid", "mtp_num_hidden_layers": 1}, None),
        ("gpt2", {"hidden_size": 48, "n_special": 2}, ["n_special"]),
        ("neox", {"rotary_pct": 0.25, "rope_theta": 7.0}, []),
    ],
)  # fmt: skip
def test_a_setting_counts_as_in_transformers_or_is_named_as_passed_over(
    case, changes, named, tmp_path
):
    edit_settings(saved(tiny_model(CASES[case][0], **CASES[case][1]), tmp_path), **changes)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        expected = theirs(torch.tensor(IDS[None]), use_cache=False).logits[0]
    np.testing.assert_allclose(floating(tmp_path, IDS), expected, atol=2e-4)
    assert NativeModel(tmp_path).passed_over == (sorted(changes) if named is None else named)


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_however_the_tensors_are_stored_the_model_is_the_same(family, tmp_path):
    model = tiny_model(family, tie_word_embeddings=True).bfloat16()
    plain = load(compile_model(saved(model, tmp_path / "a/tiny")).data)
    sharded = saved(model.half().float(), tmp_path / "b/tiny", max_shard_size="20kB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    np.testing.assert_allclose(
        floating(sharded, IDS), floating(tmp_path / "a/tiny", IDS), atol=1e-4
    )

    def bare(tensors):
        """With no prefix, a copy of the embedding as the head, and an old buffer."""
        tensors = {name.split(".", 1)[1]: tensor for name, tensor in tensors.items()}
        embedding = tensors.get("wte.weight", tensors.get("embed_tokens.weight"))
        return tensors | {"lm_head.weight": embedding.clone(), "h.0.attn.bias": torch.ones(3) > 0}

    rewrite(tmp_path / "a/tiny", bare)
    assert compile_model(tmp_path / "a/tiny").data == plain.data


def test_a_vocabulary_of_several_slices(tmp_path, monkeypatch):
    monkeypatch.setattr("hdcc.compiler.model.native.SLICE_ROWS", 100)
    for tied in True, False:
        model = tiny_model(tie_word_embeddings=tied)
        compiled = load(compile_model(saved(model, tmp_path)).data)
        assert len(compiled.file.listed) == (6 if tied else 9)
        assert kl(logits_of(model, IDS), compiled(IDS)) < 2e-3


def test_a_key_bias_forty_times_the_usual_size(tmp_path):
    model = tiny_model("qwen2")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias[::5] = 40 * layer.self_attn.k_proj.bias.std()
    assert kl(logits_of(model, IDS), load(compile_model(saved(model, tmp_path)).data)(IDS)) < 5e-3


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "falcon"}, "the family falcon: it compiles llama, "),
        ("llama", {"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", rope(rope_type="dynamic", factor=2.0), "rope_type is 'dynamic'"),
        ("llama", rope(rope_type="linear"), "Missing required keys .*factor"),
        ("llama", {"is_causal": False}, "is_causal is False: hdcc does not implement"),
        ("llama", rope(**LINEAR, partial_rotary_factor=0.5), "partial_rotary_factor is 0.5"),
        ("llama", {"hidden_size": "48"}, "hidden_size is '48': it must be a whole number"),
        ("llama", {"vocab_size": "48"}, "'vocab_size' expected int"),
        ("qwen3", {"head_dim": 10**30}, "the limit is 1024"),
        ("gpt2", {"n_head": 49}, "it must divide n_embd"),
        ("llama", {"intermediate_size": -1}, "intermediate_size is -1: it must be a whole number"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads is 0"),
        ("llama", {"num_hidden_layers": 10**9}, "the limit is 512"),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ("llama", {"num_hidden_layers": 1}, "layers.1.* which llama does not use"),
        ("llama", {"intermediate_size": 81}, r"has shape \[80, 48\], and the settings give \[81"),
        ("llama", {"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ("llama", {"max_position_embeddings": 10**7}, "the context is 10,000,000"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("mixtral", {"num_experts_per_tok": 6}, "there are only 5 experts"),
        (
            "mixtral",
            {"num_local_experts": 6},
            "gate.weight has shape .5, 48., and the settings give .6",
        ),
        ("mixtral", {"num_local_experts": 10**9}, "a block's experts is 1,000,000,000"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 9.0]}, "time_step_limit"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "no keys to share"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 2}, "must be linear_attention"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "4 heads cannot share 3"),
        ("qwen3_5_text", {"linear_key_head_dim": 512}, "linear attention is 512"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 3}, r"conv1d.weight has shape \[160, 1, 4\]"),
        ("gemma3_text", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, changes, message, tmp_path):
    edit_settings(saved(tiny_model(family), tmp_path), **changes)
    with pytest.raises(HdccError, match=message):
        compile_model(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vision.weight": torch.ones(2)}, "vision.weight, which llama does not use"),
        ({"model.norm.weight": torch.full((48,), torch.nan)}, "norm.weight .* not finite"),
        ({"model.norm.weight": torch.ones(48, dtype=torch.int8)}, "holds I8"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_refused_by_name(change, message, tmp_path):
    rewrite(saved(tiny_model(), tmp_path), lambda tensors: tensors | change)
    with pytest.raises(HdccError, match=message):
        compile_model(tmp_path)


@pytest.mark.parametrize("zeroed", ["", "mlp.down_proj", "norm.weight", "embed_tokens", "lm_head"])
def test_a_model_with_dead_parts_compiles(zeroed, tmp_path):
    model = tiny_model(context=96 if zeroed else 1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= not zeroed or zeroed not in name
    ids = IDS[: model.config.max_position_embeddings]
    assert kl(logits_of(model, ids), load(compile_model(saved(model, tmp_path)).data)(ids)) < 5e-3
