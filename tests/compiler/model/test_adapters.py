"""LoRA adapters as peft and mlx-lm save them, against those libraries' own logits."""

import json

import mlx.core as mx
import numpy as np
import peft
import pytest
import torch
import transformers
from hdcc.compiler import compile_within
from hdcc.compiler.model.native import NativeModel, compilable_checkpoint
from hdcc.compiler.model.packing import Packer
from hdcc.runtime import HdccError, load
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from safetensors.torch import load_file, save_file

from ...checkpoints import (
    VOCABULARY,
    byte_tokenizer,
    edit_settings,
    floating,
    kl,
    logits_of,
    saved,
    tiny_model,
)
from .test_mlx_checkpoints import source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = np.array([7, 150, *np.random.default_rng(0).integers(VOCABULARY, size=22)])
TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}
ALL, SOME = {"target_modules": "all-linear"}, {"target_modules": ["q_proj", "down_proj"]}
EMBEDDING = {"target_modules": ["embed_tokens", "v_proj"]}
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
HEAD = {"target_modules": ["lm_head"]}
DORA, KEEP_TIED = {"use_dora": True}, {"ensure_weight_tying": True}
TOKENS = SOME | {"trainable_token_indices": [7, 150]}
CASES = {
    "plain": ("llama", {}, ALL),
    "rslora": ("qwen3", {"head_dim": 16}, ALL | {"use_rslora": True}),
    "patterns": (
        "mistral", {},
        ALL | {"rank_pattern": {"q_proj": 2},
               "alpha_pattern": {r"layers\.1\.mlp\..*": 3, "^model.layers.0.self_attn.q_proj": 20}},
    ),
    "one-block": ("qwen2", {}, SOME | {"layers_to_transform": [1], "bias": "all"}),
    "biases": ("llama", BIASED, SOME | {"bias": "lora_only", "lora_bias": True}),
    "dora": ("llama", BIASED, ALL | DORA),
    "gpt2": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "wte", "wpe"]}),
    "gpt2-dora": ("gpt2", {}, ALL | DORA | {"fan_in_fan_out": True, "bias": "all"}),
    "neox": ("gpt_neox", {"rotary_pct": 0.5}, ALL | {"modules_to_save": ["embed_in"]}),
    "gemma": ("gemma3_text", {"head_dim": 16}, EMBEDDING),
    "qwen3.5": ("qwen3_5_text", {}, ALL),
    "qwen3.5-saved": ("qwen3_5_text", {}, SOME | {"modules_to_save": ["linear_attn"]}),
    "ends": ("llama", {}, ENDS),
    "ends-dora": ("llama", TIED, ENDS | DORA),
    "tied-embedding": ("llama", TIED, EMBEDDING),
    "tied-head": ("llama", TIED, HEAD),
    "kept-tied": ("llama", TIED, EMBEDDING | KEEP_TIED),
    "saved": ("llama", {}, SOME | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved-tied": ("llama", TIED, SOME | {"modules_to_save": ["embed_tokens"]}),
    "saved-kept-tied": ("llama", TIED, SOME | {"modules_to_save": ["embed_tokens"]} | KEEP_TIED),
    "tokens": ("llama", {}, TOKENS),
    "tokens-tied": ("llama", TIED, TOKENS),
    "tokens-apart": (
        "llama", {}, SOME | {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [9, 150]}},
    ),
}  # fmt: skip
RESIZED = "plain", "ends", "tied-embedding", "tied-head", "saved", "saved-tied", "tokens-tied"


def tuned(folder, lora, vocabulary=None):
    """The model in `folder` with an adapter, every trained parameter of which has moved."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **lora)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr("hdcc.compiler.model.native.SLICE_ROWS", 100)
    monkeypatch.setattr("hdcc.compiler.model.adapters.BAND_ROWS", 70)


@pytest.mark.parametrize(
    ("case", "vocabulary"), [(case, None) for case in CASES] + [(case, 300) for case in RESIZED]
)
def test_an_adapter_of_peft_gives_its_logits(case, vocabulary, tmp_path):
    family, settings, lora = CASES[case]
    model = tuned(saved(tiny_model(family, **settings), tmp_path / "base"), lora, vocabulary)
    found = floating(saved(model, tmp_path / "adapter"), IDS)
    np.testing.assert_allclose(found, logits_of(model, IDS), atol=3e-4)


@pytest.mark.parametrize(
    ("family", "kind", "keys", "quantised"),
    [
        ("llama", "lora", ["model.embed_tokens", "mlp.up_proj"], False),
        ("llama", "dora", ["model.embed_tokens", "self_attn.o_proj"], False),
        ("qwen2", "dora", None, True),
        ("qwen3", "lora", ["lm_head", "self_attn.q_proj"], True),
        ("qwen3_5_text", "lora", None, False),
        ("gemma3_text", "lora", None, False),
        ("gpt2", "dora", None, False),
        ("gpt_neox", "lora", None, False),
    ],
)
def test_an_adapter_of_mlx_gives_its_logits(family, kind, keys, quantised, tmp_path):
    model, config = load_model(base := source(family, tmp_path / "base"))
    if quantised:
        model, config = quantize_model(model, config, 32, 4)
        save_model(base := tmp_path / "quantised", model)
        save_config(config, base / "config.json")
    lora = {"rank": 4, "scale": 2.5, "dropout": 0.0, "keys": keys}
    model.freeze()
    linear_to_lora_layers(model, 1, lora, kind == "dora")
    random = np.random.default_rng(0)
    weights = {
        name: value + mx.array(0.1 * random.standard_normal(value.shape, "f"))
        for name, value in tree_flatten(model.trainable_parameters())
    }
    model.load_weights(list(weights.items()), strict=False)
    (folder := tmp_path / "adapters").mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    settings = {"model": str(base), "fine_tune_type": kind, "lora_parameters": lora, "iters": 9}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    expected = np.array(model(mx.array(IDS[None]))[0])
    np.testing.assert_allclose(floating(folder, IDS), expected, atol=3e-4)


@pytest.fixture
def base(tmp_path):
    return saved(tiny_model(), tmp_path / "base", byte_tokenizer())


@pytest.fixture
def adapter(base, tmp_path):
    return saved(tuned(base, SOME), tmp_path / "adapter")


def test_an_adapter_may_be_given_or_beside_its_base_or_in_torchs_format(base, tmp_path):
    model = tuned(base, ALL)
    expected, folder = logits_of(model, IDS), saved(model, tmp_path / "a", safe_serialization=False)
    edit_settings(folder, file="adapter_config.json", base_model_name_or_path="/gone/base")
    with pytest.raises(HdccError, match=r"no folder /gone/base.* with --adapter"):
        compilable_checkpoint(folder)
    given = compilable_checkpoint(base, adapter=folder)
    np.testing.assert_allclose(floating(given, IDS), expected, atol=3e-4)
    np.testing.assert_allclose(floating(saved(model, base), IDS), expected, atol=3e-4)
    with pytest.raises(HdccError, match="has an adapter of its own"):
        compilable_checkpoint(base, adapter=folder)


def packer_of(checkpoint):
    return Packer.of(NativeModel(checkpoint), checkpoint, "tiny")


def test_a_tuned_model_is_told_from_its_base_and_from_another_tuning(base, adapter, tmp_path):
    other = saved(tuned(base, SOME), tmp_path / "other/adapter")
    checkpoints = [compilable_checkpoint(base, adapter=own) for own in (None, adapter, other)]
    records = [packer_of(checkpoint).about for checkpoint in checkpoints]
    assert len({record["checksum"] for record in records}) == 3
    assert len({json.dumps(checkpoint.identity()) for checkpoint in checkpoints}) == 3
    assert records[1]["adapter"] == {"name": "./adapter", "revision": None, "base": "./base"}


def test_one_changed_weight_changes_the_checksum(base):
    before, tensors = NativeModel(base).checksum, load_file(path := base / "model.safetensors")
    tensors["model.embed_tokens.weight"][-1, -1] += 0.01
    save_file(tensors, path)
    assert NativeModel(base).checksum != before


def test_the_licences_of_the_base_and_of_the_adapter_are_both_kept(base, adapter):
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    (adapter / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    assert packer_of(compilable_checkpoint(adapter)).about["licence"] == "mit, cc-by-nc-4.0"


def test_an_adapters_own_template_and_tokenizer_win(adapter):
    (adapter / "chat_template.jinja").write_text("own")
    assert packer_of(compilable_checkpoint(adapter)).text.template == "own"
    tokenizer = byte_tokenizer("its own")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(adapter)
    text = packer_of(compilable_checkpoint(adapter)).text
    assert text.template == "its own" and text.tokenizer.token_to_id("<new>") == VOCABULARY


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3': hdcc merges only LORA"),
        ({"init_lora_weights": "pissa"}, "'pissa': that changes the base's weights"),
        ({"layer_replication": [[0, 2]]}, "layer_replication .* does not implement"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"a_later_variant": True}, "a_later_variant"),
        ({"lora_alpha": "8"}, "lora_alpha is '8': it must be a number"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern is wrong"),
        ({"base_model_name_or_path": None}, "does not name its base"),
    ],
)
def test_a_setting_that_cannot_be_merged_is_refused_by_name(changes, message, adapter):
    edit_settings(adapter, file="adapter_config.json", **changes)
    with pytest.raises(HdccError, match=message):
        compilable_checkpoint(adapter)


QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("base_model.model.score.weight", (2, 48), "cannot merge the adapter's tensor .*score"),
        (f"{QUERIES}.lora_E", (4, 1), "cannot merge the adapter's tensor .*lora_E"),
        (f"{QUERIES}.lora_B.bias", (48,), "cannot merge the adapter's tensor .*lora_B.bias"),
        (f"{QUERIES}.lora_A.weight", (4, 64), r"shape \[4, 64\], and this model needs \[4, 48\]"),
        (f"{QUERIES}.lora_A.weight", None, "not both factors"),
    ],
)
def test_a_tensor_that_cannot_be_merged_is_refused_by_name(name, shape, message, adapter):
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    tensors.pop(name, None)
    save_file(tensors | ({name: torch.ones(shape)} if shape else {}), path)
    with pytest.raises(HdccError, match=message):
        NativeModel(adapter)


def test_an_adapter_with_no_weights_is_refused(adapter):
    save_file({}, path := adapter / "adapter_model.safetensors")
    with pytest.raises(HdccError, match="holds no tensor"):
        NativeModel(adapter)
    path.unlink()
    with pytest.raises(HdccError, match=r"no adapter_model\.safetensors"):
        NativeModel(adapter)


def test_a_model_made_to_a_size_has_its_adapter(tmp_path):
    base = saved(tiny_model(depth=1, context=24), tmp_path / "base")
    model = tuned(base, ALL)
    adapter, expected = saved(model, tmp_path / "adapter"), logits_of(model, IDS)
    compiled = load(compile_within(base, "1MB", effort=0.01, meshes=False, adapter=adapter).data)
    assert kl(expected, compiled(IDS)) < 5e-3 < 0.1 < kl(expected, floating(base, IDS))
