import re
import shlex
import sys

import numpy as np
import pytest
from hdcc.compiler.graph.arrays import ArrayOps
from hdcc.compiler.mesh.features import FORMS
from hdcc.runtime.errors import HdccError
from hdcc.surrogate.hosts import choose_host, host_of, load_host, public_name
from hdcc.surrogate.hosts.memory import free_within_limits

TOKENS = np.random.default_rng(0).integers(4, 128, (2, 12))


def own_logits(host):
    output = host.model(host.array(TOKENS))
    return host.numpy(getattr(output, "logits", output))


def test_blocks_run_in_pieces_exactly_as_the_model_runs_them(tiny_host, family):
    logits = []
    for name in ("transformers", "mlx"):
        host = tiny_host(family, name)
        assert (host.depth, host.width, host.context, host.vocabulary) == (6, 64, 256, 128)
        assert host.encode("a b.\n") == list(b"a b.\n")
        run = host.start(TOKENS)
        final = run.run(run.run(run.run(run.embedded, 0, 2), 2, 4), 4)
        assert np.array_equal(host.numpy(final), host.numpy(host.final_states(TOKENS)))
        logits.append(host.numpy(host.logits(final.reshape(-1, 64))).reshape(2, 12, -1))
        np.testing.assert_allclose(logits[-1], own_logits(host), atol=1e-5)
    np.testing.assert_allclose(*logits, atol=2e-3)


def test_some_columns_of_the_logits_are_those_of_the_whole(tiny_host, host_name):
    host = tiny_host("llama", host_name)
    final, columns = host.final_states(TOKENS)[0], np.array([9, 3, 77])
    some = host.numpy(host.logits(final, host.array(columns)))
    np.testing.assert_allclose(some, host.numpy(host.logits(final))[:, columns], atol=1e-5)


@pytest.mark.parametrize(
    ("family", "name", "bits"),
    [("gpt2", "transformers", None), ("qwen3_5", "transformers", None), ("qwen3_5", "mlx", 4)],
)
def test_the_gradient_through_two_windows_matches_finite_differences(
    tiny_host, tiny_mesh, family, name, bits
):
    host = tiny_host(family, name, bits)
    run, native = host.start(TOKENS), host.final_states(TOKENS)
    weights = {key: host.array(weight / 2) for key, weight in tiny_mesh().weights.items()}

    def loss(weights):
        def mesh(x):
            return x + FORMS["causal"].update(ArrayOps(host.xp), weights, x)

        final = run.run(mesh(run.run(mesh(run.run(run.embedded, 0, 1)), 2, 3)), 5)
        both = (host.log_probabilities(states.reshape(-1, 64)) for states in (native, final))
        return host.divergence(*both).mean()

    value, gradients = host.gradient(loss, weights)
    norm = np.sqrt(sum((host.numpy(gradient) ** 2).sum() for gradient in gradients.values()))
    up, down = (
        float(loss({key: weights[key] + gradients[key] * float(step / norm) for key in weights}))
        for step in (1e-3, -1e-3)
    )
    assert down < value < up
    assert (up - down) / 2e-3 == pytest.approx(norm, rel=0.02)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_fast_mode_keeps_a_float32_residual(tiny_host, host_name, family, dtype):
    fast = tiny_host(family, host_name, dtype=dtype, fast=True)
    run = fast.start(TOKENS)
    final = fast.numpy(run.run(run.embedded))
    exact = tiny_host(family, host_name)
    assert np.linalg.norm(final - exact.numpy(exact.final_states(TOKENS))) < 0.05 * np.linalg.norm(
        final
    )
    assert (final.view(np.uint32) & 0xFFFF).any(), "every value fits in bfloat16"


def test_a_large_vocabulary_with_one_likely_token_sums_to_one(tiny_host, host_name):
    host, logits = tiny_host("llama", host_name), np.random.default_rng(0).normal(0, 2, (4, 50257))
    logits[:, 5] = 18
    logs = host.numpy(host.log_softmax(host.array(logits))).astype(np.float64)
    np.testing.assert_allclose(np.exp(logs).sum(-1), 1, atol=5e-5)


def test_a_checkpoint_that_lacks_weights_is_refused(tiny_host, tmp_path):
    host = tiny_host()
    del host.blocks[5]
    host.model.save_pretrained(tmp_path)
    with pytest.raises(HdccError, match="lacks 9 of its weights"):
        load_host(str(tmp_path), "transformers")


def test_cached_steps_give_the_logits_of_one_pass(tiny_host, host_name):
    host = tiny_host("gemma3", host_name)
    step = host.decoder()
    step(TOKENS[:, :11])
    np.testing.assert_allclose(step(TOKENS[:, 11:]), own_logits(host)[:, -1], atol=1e-4)


def test_a_model_offloaded_to_disk_gives_the_same_logits(tiny_host, tiny_folder, tmp_path):
    from transformers import AutoModelForCausalLM

    resident = tiny_host("qwen3")
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(["model.layers", "model.norm", "lm_head"], "disk")
    model = AutoModelForCausalLM.from_pretrained(
        tiny_folder("qwen3"), device_map=places, offload_folder=tmp_path
    )
    host = host_of(model, resident.tokenizer)
    assert next(host.blocks[3].parameters()).is_meta
    run = host.start(TOKENS)
    logits = host.logits(run.run(run.run(run.embedded, 0, 3), 3)[0], host.array(np.arange(5)))
    np.testing.assert_allclose(host.numpy(logits), own_logits(resident)[0, :, :5], atol=1e-5)
    assert host.block_bytes(3) == resident.block_bytes(3)


def test_a_missing_extra_gives_the_command_to_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    with pytest.raises(HdccError, match="needs the mlx extra") as refusal:
        choose_host("mlx")
    words = shlex.split(str(refusal.value).partition("Run: ")[2])
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    wanted = {re.match(r"[\w-]+", word)[0] for word in words[4:]}
    assert "mlx-lm" in wanted and "torch" not in wanted
    assert choose_host() == "transformers"


def test_a_checkpoint_in_a_form_of_mlx_never_goes_to_transformers(tiny_folder, tmp_path):
    from mlx_lm import convert

    convert(str(tiny_folder("qwen3")), str(tmp_path / "4-bit"), quantize=True, q_group_size=32)
    assert load_host(str(tmp_path / "4-bit")).kind == "mlx"
    with pytest.raises(HdccError, match="transformers cannot read"):
        load_host(str(tmp_path / "4-bit"), "transformers")


def test_a_folder_without_a_model_is_named(tmp_path, host_name):
    with pytest.raises(HdccError, match=f"{tmp_path} is not a checkpoint"):
        load_host(str(tmp_path), host_name)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bamba", {"attn_layer_indices": [1, 4], "mamba_n_heads": 4, "mamba_d_state": 8}),
        ("recurrent_gemma", {"lru_width": 64}),
    ],
)
def test_cached_steps_know_their_positions_and_cache(tiny_host, random_model, kind, settings):
    shared = {"intermediate_size": 64, "num_key_value_heads": 1, "initializer_range": 0.1}
    host = host_of(random_model(kind, **shared | settings), tiny_host().tokenizer)
    expected, step = host.numpy(host.logits(host.final_states(TOKENS)[:, -1])), host.decoder()
    step(TOKENS[:, :11])
    np.testing.assert_allclose(step(TOKENS[:, 11:]), expected, atol=1e-4)


def test_two_start_tokens_are_both_known_and_a_closing_token_is_not_among_them(tiny_host):
    from tokenizers.processors import TemplateProcessing

    host = tiny_host()
    host.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<unk> <s> $A </s>", special_tokens=[("<unk>", 3), ("<s>", 1), ("</s>", 2)]
    )
    again = host_of(host.model, host.tokenizer)
    assert (host.start_tokens, again.start_tokens, tiny_host("gpt2").start_tokens) == (
        [1],
        [3, 1],
        [],
    )
    assert again.encode("<unk><s>a") == list(b"<unk><s>a")


def test_a_name_holds_no_place_on_this_machine(tiny_host, tmp_path, monkeypatch):
    (tmp_path / "private/model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    names = {
        "lab/model": "lab/model",
        "gpt2": "gpt2",
        "private/model": "./model",
        "/home/someone/model/": "./model",
        "/cache/hub/models--lab--model/snapshots/0123": "lab/model",
    }
    assert {source: public_name(source) for source in names} == names
    assert tiny_host().describe()["name"] == "./tiny-llama"


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used", "cached"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/hidden",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_free_memory_is_within_a_containers_limit(tmp_path, line, folder, limit, used, cached):
    assert free_within_limits(5000, tmp_path) == 5000
    group = tmp_path / "sys/fs/cgroup" / folder
    files = {tmp_path / "proc/self/cgroup": f"3:cpu:/\n{line}", group / limit: "1000"}
    files |= {group / used: "600", group / "memory.stat": f"anon 500\n{cached} 100"}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert (free_within_limits(5000, tmp_path), free_within_limits(70, tmp_path)) == (500, 70)
    (group / limit).write_text("max\n")
    assert free_within_limits(5000, tmp_path) == 5000


def test_on_a_mac_the_limit_caps_the_gpu(monkeypatch):
    from hdcc.surrogate.hosts.transformers import offloading

    monkeypatch.setattr(offloading, "get_max_memory", lambda: {"mps": 10**10})
    monkeypatch.setenv("HDCC_MAX_MEMORY", "2MB")
    assert offloading.budget() == {"mps": 2_000_000}
