"""What transformers, and the tools built on it, do with a patched model."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
import transformers
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach, load_model, save_model
from hdcc.surrogate.hosts.transformers.masks import read_token_kinds


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "qwen3_5"])
def test_three_beams_cached_equal_uncached(tiny, family, program, tokens):
    driver = tiny(family)
    attach(driver.model, program(0, 1), program(3, 3))
    prompts = [tokens[0, :9], tokens[1, :4]]
    options = {"num_beams": 3, "num_return_sequences": 3}
    assert driver.generate(prompts, 6, **options) == driver.generate(
        prompts, 6, use_cache=False, **options
    )


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_padding_anywhere_is_invisible(tiny, family, attention, program, tokens, close):
    driver = tiny(family, attn_implementation=attention)
    attach(driver.model, program(0, 0), program(2, 3))
    mask = np.array([[0, 0, 1, 1, 0, 1, 1, 0], [1, 1, 1, 0, 0, 1, 0, 1]])
    ids, positions, cache = tokens[:, :8], np.maximum(mask.cumsum(1) - 1, 0), driver.cache()
    pieces = [
        driver.logits(
            ids[:, a:b], cache, attention_mask=mask[:, :b], position_ids=positions[:, a:b]
        )
        for a, b in [(0, 4), (4, 5), (5, 7)]
    ]
    for row, logits in enumerate(np.concatenate(pieces, axis=1)):
        real = mask[row, :7] == 1
        close(logits[real], driver.logits(ids[row, None, :7][:, real])[0])


def test_nan_in_padding_never_reaches_a_mesh(tiny, program, tokens, close):
    driver = tiny()
    attach(driver.model, program(0, 5))
    states = driver.model.get_input_embeddings()(torch.tensor(tokens)).detach()
    mask = np.ones_like(tokens)
    states[0, :4], mask[0, :4] = torch.nan, 0
    logits = driver.logits(None, inputs_embeds=states, attention_mask=mask)
    close(logits[0, 4:], driver.logits(tokens[:1, 4:])[0])


@pytest.mark.parametrize("told_by", ["positions", "mask"])
def test_packed_documents_keep_apart(tiny, told_by, program, tokens, close):
    driver = tiny()
    attach(driver.model, program())
    document = np.repeat([0, 1], [6, 7])
    options = {"position_ids": np.r_[0:6, 0:7][None]}
    if told_by == "mask":
        options = {"attention_mask": np.tril(document[:, None] == document)[None, None]}
    close(driver.logits(tokens[:1], **options)[:, 6:], driver.logits(tokens[:1, 6:]))


def test_a_mask_that_branches_is_refused(tiny, program, tokens):
    driver = tiny()
    attach(driver.model, program())
    mask = np.tril(np.ones((13, 13), bool))
    mask[8:, 5:8] = False
    with pytest.raises(HdccError, match="branches at token 8"):
        driver.logits(tokens[:1], attention_mask=mask[None, None])


def test_flash_and_flex_masks_read_as_dense_ones():
    from torch.nn.attention.flex_attention import create_block_mask, create_mask

    real = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]]).bool()

    def sees(row, head, query, key):
        return real[row, key] & (key <= query)

    for mask in (
        real,
        *(make(sees, 2, 1, 5, 5, "cpu") for make in (create_mask, create_block_mask)),
    ):
        assert read_token_kinds(mask, None, 2, 5, 0, False).tolist() == real.int().tolist()


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("window", [(0, 2), (2, 3)])
def test_a_static_cache_generates_the_same_twice(tiny, family, window, program, tokens):
    driver, prompts = tiny(family), [tokens[0, :6], tokens[1, :3]]
    try:
        driver.generate(prompts, 1, cache_implementation="static")
    except KeyError:
        pytest.skip("this transformers has no static cache for the native model")
    attach(driver.model, program(*window))
    expected = driver.generate(prompts, 6)
    for _ in range(2):
        assert driver.generate(prompts, 6, cache_implementation="static") == expected


def test_a_cache_made_without_a_config_grows_its_slots(tiny, program, tokens, close):
    driver = tiny()
    attach(driver.model, program(0, 1), program(4, 5))
    cache = transformers.DynamicCache()
    close(driver.chunked(tokens, [5, 1, 7], cache), driver.logits(tokens))
    assert [layer.keys is not None for layer in cache.layers] == [0, 0, 1, 1, 0, 0]
    assert [cache.get_seq_length(index) for index in range(6)] == [13] * 6


def test_rows_can_be_repeated_and_selected(tiny, program, tokens, close):
    driver = tiny()
    attach(driver.model, program())
    cache = driver.cache()
    driver.logits(tokens[:, :6], cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([2, 1]))
    close(driver.logits(tokens[::-1, 6:].copy(), cache), driver.logits(tokens)[::-1, 6:])


def test_assisted_generation_equals_greedy(tiny, program, tokens):
    driver, draft = tiny("qwen3"), tiny("qwen3").model
    attach(driver.model, program(2, 3))
    attach(draft, program(2, 3), program(5, 5))
    prompt = [tokens[0]]
    assert driver.generate(prompt, 12, assistant_model=draft) == driver.generate(prompt, 12)


def test_hidden_states_still_come_one_for_each_block(tiny, program, tokens):
    model = attach(tiny().model, program(2, 3))
    states = model(torch.tensor(tokens), output_hidden_states=True).hidden_states
    assert len(states) == 7
    assert np.array_equal(states[4].detach(), program(2, 3)(states[2].detach().numpy()))


def test_pipeline_and_the_evaluation_harness_take_it(tiny, program):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    driver = tiny("qwen3")
    attach(driver.model, program())
    tokenizer = driver.tokenizer
    texts = ["The tide came in", "Snow"]
    ids = [tokenizer.encode(text) for text in texts]
    expected = [tokenizer.decode(driver.greedy_uncached(i, 4), True) for i in ids]

    pipeline = transformers.pipeline("text-generation", driver.model, tokenizer=tokenizer)
    results = pipeline(
        texts, max_new_tokens=4, do_sample=False, return_full_text=False, batch_size=2
    )
    assert [result[0]["generated_text"] for result in results] == expected

    harness = HFLM(driver.model, tokenizer=tokenizer, batch_size=2)
    options = {"max_gen_toks": 4, "until": ["</s>"]}
    requests = [Instance("generate_until", {}, (text, options), 0) for text in texts]
    assert harness.generate_until(requests) == expected
    requests = [Instance("loglikelihood", {}, (text, "x"), 0) for text in texts]
    for (score, _), prompt in zip(harness.loglikelihood(requests), ids, strict=True):
        scores = torch.tensor(driver.logits([prompt])[0, -1]).log_softmax(-1)
        assert score == pytest.approx(scores[tokenizer.encode("x")[0]].item(), abs=3e-3)


def test_a_model_spread_over_devices_gives_the_same_bits(tiny, program, tokens, tmp_path):
    whole = tiny("qwen3")
    places = {f"model.layers.{index}": "cpu" if index in (0, 3) else "disk" for index in range(6)}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    spread = tiny("qwen3", device_map=places | {"lm_head": "disk"}, offload_folder=tmp_path)
    for driver in (whole, spread):
        attach(driver.model, program(0, 0), program(2, 4))
    assert spread.model.model.layers[1].mlp.up_proj.weight.is_meta
    assert np.array_equal(spread.chunked(tokens, [9, 4]), whole.chunked(tokens, [9, 4]))


def test_weights_that_accelerate_holds_are_freed(tiny, program, tokens):
    from accelerate import cpu_offload

    driver = tiny("qwen3")
    expected = driver.reference(tokens, [program()])
    cpu_offload(driver.model, execution_device=torch.device("cpu"))
    weight = weakref.ref(driver.model.model.layers[2].mlp.up_proj._hf_hook.weights_map["weight"])
    attach(driver.model, program())
    gc.collect()
    assert weight() is None
    assert np.array_equal(driver.logits(tokens), expected)


@pytest.mark.parametrize("kind", ["bloom", "falcon", "gpt_neox", "opt", "phi", "mpt", "mamba"])
def test_older_calling_conventions_work_too(drive, random_model, kind, program, tokens):
    driver = drive(attach(random_model(kind), program(0, 0), program(2, 3)))
    prompts = [tokens[0].tolist(), tokens[1, :4].tolist()]
    assert driver.generate(prompts, 4) == [driver.greedy_uncached(p, 4) for p in prompts]


def test_blocks_that_share_keys_and_values_are_refused_by_name(
    drive, random_model, program, tokens, close, tmp_path
):
    model = random_model(
        "gemma4_text",
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 3,
        num_key_value_heads=1,
        intermediate_size=64,
        vocab_size_per_layer_input=128,
        hidden_size_per_layer_input=8,
    )
    for window in [(2, 2), (4, 5)]:
        with pytest.raises(HdccError, match="from block 2 on they share keys and values"):
            attach(model, program(*window))
    driver = drive(attach(model, program(0, 1)))
    close(driver.chunked(tokens, [5, 1, 7]), driver.logits(tokens))
    save_model(model, tmp_path)
    assert np.array_equal(drive(load_model(tmp_path)).logits(tokens), driver.logits(tokens))


def test_the_real_model_generates_with_its_fitted_mesh(drive, request):
    from hdcc.compiler import compile_mesh
    from hdcc.runtime import load

    data, name = request.config.rootpath / "tests" / "data", "HuggingFaceTB/SmolLM2-135M"
    program = load(compile_mesh(data / "causal.npz", np.load(data / "inputs.npy")).data)
    driver = drive(transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"))
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode("The capital of France is")
    expected = driver.reference([prompt], [program])
    attach(driver.model, program)
    assert np.array_equal(driver.logits([prompt]), expected)
    assert driver.generate([prompt, prompt[:2]], 4)[0] == driver.greedy_uncached(prompt, 4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_decode_forks_and_trims_with_the_bits_of_one_pass(tiny, dtype, program):
    driver, ids = tiny(dtype=dtype), np.random.default_rng(0).integers(5, 128, (1, 300))
    attach(driver.model, program(0, 5))
    seen = []
    driver.model.model.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    cache = driver.cache()
    with torch.inference_mode():
        driver.chunked(ids[:, :4], [2, 1, 1], cache)
    driver.chunked(ids[:, 4:290], [1] * 286, cache)
    driver.chunked(ids[:, 290:], [1] * 10, copy.deepcopy(cache))
    driver.trim(cache, 50)
    driver.chunked(ids[:, 240:], [1, 1, 58], cache)
    driver.logits(ids)
    whole = seen.pop()
    assert torch.equal(torch.cat(seen, 1), torch.cat([whole, whole[:, 240:]], 1))


def test_torch_compile_steps_around_a_mesh(tiny, program, tokens):
    driver = tiny()
    attach(driver.model, program(1, 5))
    expected = driver.chunked(tokens[:1], [12, 1])
    driver.model.model.compile(backend="eager")
    assert np.array_equal(driver.chunked(tokens[:1], [12, 1]), expected)


def test_a_cache_of_many_steps_pickles_and_can_still_be_cropped(tiny, program):
    driver, ids = tiny(), np.random.default_rng(0).integers(5, 128, (2, 502))
    attach(driver.model, program(0, 5))
    cache = driver.cache()
    driver.chunked(ids[:, :500], [1] * 500, cache)
    copied = pickle.loads(pickle.dumps(cache))
    for each in (cache, copied):
        driver.trim(each, 40)
    assert np.array_equal(driver.logits(ids[:, 500:], copied), driver.logits(ids[:, 500:], cache))


def test_tracing_and_paging_are_refused_by_name(tiny, program, tokens):
    model, ids = attach(tiny().model, program(0, 5)), torch.tensor(tokens)
    states = model.get_input_embeddings()(ids).detach()
    uses = {
        "inside torch.export": lambda: torch.export.export(model, (ids,), strict=False),
        "inside torch.jit.trace": lambda: torch.jit.trace(model.model.layers[0], states),
        "inside torch.func": lambda: torch.vmap(model.model.layers[0])(states[None]),
        "which generate_batch needs": lambda: model.generate_batch(tokens.tolist()),
    }
    for message, use in uses.items():
        with pytest.raises(HdccError, match=message):
            use()
