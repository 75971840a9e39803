"""What mlx-lm does with a patched model."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach, load_model, save_model
from hdcc.surrogate.patching import fingerprint
from mlx_lm.generate import BatchGenerator, speculative_generate_step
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


@pytest.mark.parametrize("limit", [None, 32])
def test_a_used_cache_joins_a_batch_of_new_ones(tiny, program, tokens, limit):
    driver = tiny("qwen3", "mlx")
    attach(driver.model, program())
    assert not hasattr(driver.model, "make_cache"), "mlx-lm would then ignore max_kv_size"
    first, second = tokens[0].tolist(), tokens[1, :9].tolist()
    used = caches.make_prompt_cache(driver.model, limit)
    driver.logits(tokens[1:, :5], used)
    generator = BatchGenerator(driver.model, max_tokens=4, max_kv_size=limit)
    made = {uid: [] for uid in generator.insert([first, second[5:]], caches=[None, used])}
    while responses := generator.next_generated():
        for response in responses:
            made[response.uid].append(response.token)
    generator.close()
    assert list(made.values()) == [driver.greedy_uncached(p, 4) for p in (first, second)]


def test_a_model_may_read_the_parts_of_a_replaced_block_and_have_null_settings(
    drive, program, tokens, tmp_path, close
):
    from mlx_lm.models import exaone4

    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 6, "vocab_size": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    positions = {"max_position_embeddings": 64, "rope_theta": 100.0, "rope_scaling": None}
    rest = {"rms_norm_eps": 1e-5, "tie_word_embeddings": True, "sliding_window": 4}
    settings = shape | heads | positions | rest | {"sliding_window_pattern": "LLG"}
    driver = drive(exaone4.Model(exaone4.ModelArgs("exaone4", **settings)))
    expected = driver.reference(tokens, [program()])
    save_model(attach(driver.model, program()), tmp_path)
    close(drive(load_model(tmp_path)).chunked(tokens, [5, 1, 7]), expected)
