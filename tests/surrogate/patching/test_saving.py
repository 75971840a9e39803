"""A patched model saves without the removed weights, and opens without them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach, load_model, save_model
from hdcc.surrogate.patching import load_tokenizer, patched
from hdcc.tools.cli.terminal import inert
from safetensors import safe_open


def stored(folder):
    return {key for path in folder.glob("*.safetensors") for key in safe_open(path, "np").keys()}  # noqa: SIM118


def test_every_family_reopens_with_the_same_bits(
    tiny, drive, family, host_name, program, tiny_mesh, tokens, tmp_path
):
    driver = tiny(family, host_name)
    attach(driver.model, program(0, 0), program(1, 2), tiny_mesh((4, 4)))
    save_model(driver.model, tmp_path, driver.tokenizer)
    reopened = drive(load_model(tmp_path))
    assert type(reopened.model) is type(driver.model)
    assert reopened.weights().keys() == driver.weights().keys()
    assert np.array_equal(reopened.chunked(tokens, [9, 1, 3]), driver.chunked(tokens, [9, 1, 3]))
    blocks = {next(filter(str.isdigit, key.split(".")), None) for key in stored(tmp_path)}
    assert blocks == {None, "3", "5"}
    assert load_tokenizer(tmp_path).encode("Once") == driver.tokenizer.encode("Once")


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5"])
def test_a_model_with_no_native_block_reopens_and_saves_again(
    tiny, drive, family, host_name, program, tokens, tmp_path
):
    driver = tiny(family, host_name)
    attach(driver.model, program(0, 1))
    save_model(driver.model, tmp_path / "first")
    save_model(attach(load_model(tmp_path / "first"), program(2, 5)), tmp_path / "second")
    attach(driver.model, program(2, 5))
    reopened = drive(load_model(tmp_path / "second"))
    assert np.array_equal(reopened.chunked(tokens, [9, 4]), driver.chunked(tokens, [9, 4]))


@pytest.mark.parametrize("family", ["moe", "qwen3_5"])
def test_a_quantised_model_stays_quantised(tiny, drive, family, program, tokens, tmp_path):
    driver = tiny(family, "mlx", bits=4)
    save_model(attach(driver.model, program()), tmp_path)
    assert np.array_equal(drive(load_model(tmp_path)).logits(tokens), driver.logits(tokens))


def test_save_pretrained_writes_a_folder_that_only_load_model_opens(
    tiny, drive, program, tokens, tmp_path, close
):
    from transformers import AutoModelForCausalLM

    driver = tiny()
    attach(driver.model, program()).save_pretrained(tmp_path, max_shard_size="200KB")
    with pytest.raises(OSError, match=r"no file named"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert np.array_equal(drive(load_model(tmp_path)).logits(tokens), driver.logits(tokens))


def test_an_offloaded_model_saves_and_opens_offloaded(tiny, drive, program, tokens, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    driver = tiny("qwen3", device_map=places, offload_folder=tmp_path / "spill")
    with pytest.warns(UserWarning, match="offloaded"):
        save_model(attach(driver.model, program()), tmp_path / "saved")
    places = {"model": "disk", "lm_head": "cpu"}
    model = load_model(tmp_path / "saved", device_map=places, offload_folder=tmp_path / "more")
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    assert np.array_equal(drive(model).logits(tokens), driver.logits(tokens))


def test_a_folder_from_transformers_opens_in_mlx(tiny, drive, program, tokens, tmp_path, close):
    driver = tiny("qwen3")
    save_model(attach(driver.model, program()), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_theta"] = config["rope_parameters"]["rope_theta"]  # as published models have it
    (tmp_path / "config.json").write_text(json.dumps(config))
    close(drive(load_model(tmp_path, "mlx")).logits(tokens), driver.logits(tokens))


def test_generate_runs_in_a_new_process_without_the_other_host_or_the_removed_weights(
    tiny, host_name, program, tmp_path
):
    """The config claims blocks of 1.6 terabytes each: making any of them would be fatal."""
    driver = tiny(host=host_name)
    save_model(attach(driver.model, program(0, 5)), tmp_path, driver.tokenizer)
    config = json.loads((tmp_path / "config.json").read_text()) | {"intermediate_size": 2**31 - 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    absent = "torch" if host_name == "mlx" else "mlx"
    script = f"import sys; sys.modules['{absent}'] = None; from hdcc.tools.cli import main; main()"
    command = [sys.executable, "-c", script, "generate", tmp_path, "Once", "--tokens", "6"]
    result = subprocess.run(command, capture_output=True, text=True)
    expected = driver.greedy_uncached(driver.tokenizer.encode("Once"), 6)
    text = driver.tokenizer.decode(expected, skip_special_tokens=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.rstrip("\n") == "".join(
        c if c in "\n\t" else inert(c) for c in text
    ).rstrip("\n")


def test_generate_samples_by_seed_and_refuses_what_cannot_run(tiny, host_name, program, tmp_path):
    from hdcc.tools.cli.app import build
    from typer.testing import CliRunner

    driver = tiny("gpt2", host_name)
    save_model(attach(driver.model, program()), tmp_path, driver.tokenizer)

    def generate(*arguments):
        command = ["generate", str(tmp_path), *arguments, "--json", "--tokens", "8"]
        return json.loads(CliRunner().invoke(build(), command, catch_exceptions=False).stdout)

    samples = [generate("a", "--temperature", "2", "--seed", seed)["tokens"] for seed in "112"]
    assert samples[0] == samples[1] != samples[2]
    assert generate("a", "--temperature", "1e-45")["tokens"] == generate("a")["tokens"]
    assert len(generate("a" * 254)["tokens"]) == 2
    for message, arguments in {
        "256 tokens, and the model's context is 256": ["a" * 256],
        "prompt is empty": [""],
        "no chat template": ["a", "--chat"],
        "not UTF-8": ["caf\udce9"],
        "the seed is from": ["a", "--seed", str(2**64)],
    }.items():
        with pytest.raises(HdccError, match=message):
            generate(*arguments)


def test_saving_never_touches_what_exists_or_leaves_half_a_folder(tiny, program, tmp_path):
    model = tiny().model
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(HdccError, match="no mesh attached"):
        save_model(model, tmp_path / "new")
    with patched(model, skip=[(1, 1)]), pytest.raises(HdccError, match="blocks 1-1 are skipped"):
        save_model(model, tmp_path / "new")
    with pytest.raises(HdccError, match="not an empty folder"):
        save_model(attach(model, program()), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_damaged_folder_is_refused_by_name(tiny, host_name, program, tmp_path):
    with pytest.raises(HdccError, match=r"it has no hdcc\.json"):
        load_model(tmp_path)
    save_model(attach(tiny(host=host_name).model, program(0, 0), program(2, 3)), tmp_path)
    manifest = json.loads((tmp_path / "hdcc.json").read_text())
    (tmp_path / "hdcc.json").write_text(json.dumps(manifest | {"meshes": manifest["meshes"][1:]}))
    with pytest.raises(HdccError, match=r"lacks 9 weights|Missing 9 parameters"):
        load_model(tmp_path)
    weights = next(tmp_path.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(HdccError, match=r"cannot open .*ncomplete"):
        load_model(tmp_path)
    (tmp_path / "meshes" / "2-3.hdc").write_bytes(program(2, 3, seed=1).data)
    with pytest.raises(HdccError, match=r"2-3\.hdc is not the mesh"):
        load_model(tmp_path)
    (tmp_path / "hdcc.json").write_text("{")
    with pytest.raises(HdccError, match=r"cannot read .*hdcc\.json"):
        load_model(tmp_path)
