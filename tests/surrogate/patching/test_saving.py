"""A patched model saves without the removed weights, and opens without them."""

import json

import numpy as np
import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach, load_model, save_model
from hdcc.surrogate.patching import load_tokenizer, patched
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
