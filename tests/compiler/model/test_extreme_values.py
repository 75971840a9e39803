"""Keys with large biases, and embeddings far smaller or larger than any trained one."""

import numpy as np
import pytest
from hdcc.compiler import compile_model, compile_within
from hdcc.compiler.graph.block_arrays import BlockArrays
from hdcc.compiler.graph.block_ops import Rotary
from hdcc.compiler.model.key_smoothing import smooth_keys
from hdcc.runtime import HdccError, load

from ...checkpoints import VOCABULARY, kl, logits_of, saved, tiny_model

IDS = np.random.default_rng(0).integers(VOCABULARY, size=400)
SLOWEST = [*range(60, 64), *range(124, 128)]
"""The four pairs of a head of 128 channels that RoPE turns least."""


def with_key_biases(family):
    """As large as Qwen2.5's: a head's key has a length of 778."""
    rope = {"rope_type": "default", "rope_theta": 1e6}
    if family == "gpt2":
        model = tiny_model(family, context=1024)
        model.transformer.h[0].attn.c_attn.bias.data[48:96:3] = 3000
        return model
    model = tiny_model(family, context=32_768, head_dim=128, rope_parameters=rope)
    attention = model.model.layers[0].self_attn
    attention.k_proj.bias.data.view(-1, 128)[:, SLOWEST] = 275
    attention.q_proj.bias.data.view(-1, 128)[:, SLOWEST] = 30
    return model


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_keys_lose_nothing_to_a_large_bias_even_past_the_calibrated_length(family, tmp_path):
    model = with_key_biases(family)
    compiled = compile_model(saved(model, tmp_path))
    assert kl(logits_of(model, IDS), load(compiled.data)(IDS)) < 0.01


def test_keys_lose_nothing_to_a_large_query_channel(tmp_path):
    """As in Pythia's last blocks, queries are largest where the keys hardly vary."""
    model = tiny_model("qwen2", context=512)
    attention = model.model.layers[0].self_attn
    for head, pair in enumerate([[4, 10], [5, 11]]):  # heads that share keys are large alike
        attention.q_proj.bias.data.view(2, 2, 12)[head, :, pair] = 30_000
        attention.k_proj.weight.data.view(2, 12, -1)[head, pair] /= 30_000
        attention.k_proj.bias.data.view(2, 12)[head, pair] = 0
    compiled = compile_model(saved(model, tmp_path))
    assert kl(logits_of(model, IDS), load(compiled.data)(IDS)) < 2e-3


def test_a_model_made_to_a_size_has_centred_keys_too(tmp_path):
    model = with_key_biases("gpt2")
    compiled = compile_within(saved(model, tmp_path), "1MB", effort=0.02, meshes=False)
    assert kl(logits_of(model, IDS[:150]), load(compiled.data)(IDS[:150])) < 0.01


def test_centring_makes_no_key_larger_at_any_position_of_the_context():
    rotary, context = Rotary(np.geomspace(1, 1e-6, 24), amplitude=1.2), 4096
    bias = np.random.default_rng(0).normal(size=64).astype("f")
    keys = BlockArrays().rope(np.tile(bias, (1, context, 1)), 64, rotary)
    centred = keys[0] - smooth_keys(keys[:, :32], keys[:, :32], 1, 1 / 8, rotary, context).centre
    before, after = (np.hypot(x[:, :24], x[:, 24:48]) for x in (keys[0], centred))
    assert (after <= 1.001 * before).all()
    assert (after[:, -4:] < 0.03 * before[:, -4:]).all()
    assert np.abs(centred[:, 48:]).max() < 1e-6  # RoPE leaves these channels alone


def made_to_a_size(folder):
    return compile_within(folder, "1MB", effort=0.02, meshes=False)


def with_embedding_times(scale, tied, folder):
    model = tiny_model(depth=1, tie_word_embeddings=tied)
    model.get_input_embeddings().weight.data *= scale
    return model, saved(model, folder)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("make", [compile_model, made_to_a_size])
@pytest.mark.parametrize(
    ("scale", "tied"), [(0, True), (1e-30, False), (1e-12, True), (1e-7, False)]
)
def test_a_minute_embedding_compiles(make, scale, tied, tmp_path):
    model, folder = with_embedding_times(scale, tied, tmp_path)
    assert kl(logits_of(model, IDS[:32]), load(make(folder).data)(IDS[:32])) < 5e-3


@pytest.mark.parametrize("make", [compile_model, made_to_a_size])
@pytest.mark.parametrize("tied", [False, True])
def test_a_vast_embedding_is_refused(make, tied, tmp_path):
    with pytest.raises(HdccError, match=r"too large|does not fit the integer arithmetic"):
        make(with_embedding_times(1e30, tied, tmp_path)[1])
