"""What mlx-lm does with a patched model."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach
from hdcc.surrogate.patching import fingerprint
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models import cache as caches


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_a_quantised_model_takes_a_mesh_fitted_in_transformers(tiny, tiny_mesh, family, tokens):
    from hdcc.compiler import compile_mesh
    from hdcc.runtime import load

    known = {"fingerprint": fingerprint(tiny(family).model)}
    program = load(compile_mesh(tiny_mesh((0, 2), provenance=known)).data)
    driver = tiny(family, "mlx", bits=4)
    expected = driver.reference(tokens, [program])
    attach(driver.model, program)
    assert np.array_equal(driver.logits(tokens), expected)
    text = mlx_lm.generate(driver.model, driver.tokenizer, tokens[0].tolist(), max_tokens=4)
    assert text.split() == driver.tokenizer.decode(driver.generate(tokens[:1], 4)[0]).split()


def test_speculative_decoding_equals_greedy(tiny, program, tokens):
    driver, draft = tiny("qwen3", "mlx"), tiny("qwen3", "mlx").model
    attach(driver.model, program(2, 3))
    attach(draft, program(2, 3), program(5, 5))
    steps = list(speculative_generate_step(mx.array(tokens[0]), driver.model, draft, max_tokens=24))
    assert [token for token, *_ in steps] == driver.generate(tokens[:1], 24)[0]
    assert {accepted for *_, accepted in steps} == {True, False}


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "qwen3_5"])
def test_sequences_join_and_leave_a_running_batch(tiny, family, program, tokens):
    driver = tiny(family, "mlx")
    attach(driver.model, program(0, 2))
    prompts = [tokens[0].tolist(), tokens[1, :2].tolist(), tokens[1, 2:].tolist(), [9]]
    options = {"prefill_step_size": 4, "prefill_batch_size": 2, "completion_batch_size": 3}
    assert driver.generate(prompts, 5, **options) == [driver.greedy_uncached(p, 5) for p in prompts]


def test_caches_made_by_hand_work_with_left_padding(tiny, program, tokens, close):
    driver = tiny("qwen3", "mlx")
    attach(driver.model, program(0, 1), program(4, 4))
    logits = driver.chunked(tokens, [5, 1, 7], [caches.BatchKVCache([0, 6]) for _ in range(6)])
    close(logits[:1], driver.logits(tokens[:1]))
    close(logits[1:, 6:], driver.logits(tokens[1:, 6:]))


def test_limits_on_the_keys_and_values_still_hold(tiny, program, tokens):
    driver = tiny("qwen3", "mlx")
    attach(driver.model, program(0, 1))
    limited = caches.make_prompt_cache(driver.model, max_kv_size=8)
    driver.chunked(tokens, [1] * 13, limited)
    assert [cache.size() for cache in limited] == [8] * 6
    assert limited[0].keys.nbytes == limited[1].nbytes == 0 < limited[2].keys.nbytes

    quantised, options = (
        driver.cache(),
        {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0},
    )
    made = driver.generate(tokens[:1], 4, prompt_cache=quantised, **options)
    assert isinstance(quantised[2], caches.QuantizedKVCache)
    assert made == driver.generate(tokens[:1], 4)


@pytest.mark.parametrize(("family", "bits"), [("qwen3", 4), ("gemma3", None), ("qwen3_5", None)])
def test_a_prompt_cache_survives_a_file(tiny, family, bits, program, tokens, tmp_path):
    driver, path = tiny(family, "mlx", bits), str(tmp_path / "cache.safetensors")
    attach(driver.model, program(0, 0), program(1, 2))
    cache = driver.cache()
    driver.chunked(tokens[:1, :6], [5, 1], cache)
    caches.save_prompt_cache(path, cache)
    restored = caches.load_prompt_cache(path)
    assert caches.trim_prompt_cache(restored, 2) == caches.trim_prompt_cache(cache, 2)
    assert np.array_equal(driver.logits(tokens[:1], restored), driver.logits(tokens[:1], cache))


def test_a_model_that_cannot_trim_keeps_no_history(tiny, program, tokens):
    driver = tiny("qwen3_5", "mlx")
    attach(driver.model, program(2, 3))
    cache = driver.cache()
    driver.logits(tokens, cache)
    assert cache[2].nbytes == cache[3].nbytes == 0
    assert not caches.can_trim_prompt_cache(cache)


def test_compiling_through_a_mesh_is_refused_by_name(tiny, program, tokens):
    model = attach(tiny(host="mlx").model, program())
    with pytest.raises(HdccError, match=r"blocks 2-3 cannot run inside mx\.compile"):
        mx.compile(lambda ids: model(ids))(mx.array(tokens))


def test_blocks_that_share_keys_and_values_are_refused_by_name(program):
    from mlx_lm.models import gemma4_text

    settings = {"hidden_size": 64, "num_hidden_layers": 6, "num_kv_shared_layers": 2}
    model = gemma4_text.Model(gemma4_text.ModelArgs(sliding_window_pattern=2, **settings))
    with pytest.raises(HdccError, match="share keys and values"):
        attach(model, program())
