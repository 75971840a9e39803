"""A host loads the model that is in the folder, or refuses it."""

import gc
import json
import shutil
import tempfile

import numpy as np
import peft
import pytest
import torch
import transformers
from hdcc.runtime import HdccError
from hdcc.surrogate import attach, load_host, load_model, save_model
from hdcc.tools.cli.app import build
from typer.testing import CliRunner

IDS = np.array([[1, 40, 50, 60, 70]])


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder(), tmp_path / "model")


@pytest.mark.parametrize(
    "head", ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", ""]
)
def test_a_checkpoint_with_another_head_is_refused(folder, host_name, head):
    getattr(transformers, f"AutoModel{head}").from_pretrained(folder).save_pretrained(folder)
    with pytest.raises(HdccError, match=f"is a Llama{head or 'Model'}, so it is not a causal"):
        load_host(str(folder), host_name)


def test_a_classifier_that_does_not_say_so_is_refused(folder, host_name):
    transformers.AutoModelForSequenceClassification.from_pretrained(folder).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": None}))
    with pytest.raises(HdccError, match=r"not a causal|not in model"):
        load_host(str(folder), host_name)


def logits_of(host):
    return host.numpy(host.logits(host.final_states(IDS)[0]))


def add_adapter(base, place, **settings):
    """Saves a LoRA adapter, and gives the logits that peft has with it."""
    torch.manual_seed(0)
    settings = {"target_modules": ["v_proj", "down_proj"], "init_lora_weights": False} | settings
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, **settings))
    with torch.no_grad():
        for name, weight in tuned.named_parameters():
            weight *= 1 + 0.5 * ("modules_to_save" in name)
        tuned.save_pretrained(place)
        return tuned(torch.tensor(IDS)).logits[0].numpy()


@pytest.mark.parametrize("place", ["beside its base", "alone", "given", "with its own head"])
def test_an_adapter_is_merged(folder, tmp_path, host_name, place):
    plain = logits_of(load_host(str(folder), host_name))
    adapter = folder if place == "beside its base" else tmp_path / "lora"
    head = {"modules_to_save": ["lm_head"]} if place == "with its own head" else {}
    expected = add_adapter(folder, adapter, **head)
    model, options = (folder, {"adapter": adapter}) if place == "given" else (adapter, {})
    host = load_host(str(model), host_name, **options)
    assert np.abs(expected - plain).max() > 0.1
    np.testing.assert_allclose(logits_of(host), expected, atol=2e-3)
    assert (host.name, host.describe()["adapter"]) == (f"./{model.name}", f"./{adapter.name}")


def test_a_saved_model_has_its_adapter_merged_once(folder, tmp_path, tiny_mesh, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    add_adapter(folder, folder)
    (folder / "LICENSE").write_text("Free.")
    host = load_host(str(folder), "transformers")
    save_model(attach(host.model, tiny_mesh()), saved := tmp_path / "small", host.tokenizer)
    ids = torch.tensor(IDS)
    assert torch.equal(load_model(saved)(ids).logits, host.model(ids).logits)
    assert (saved / "LICENSE").read_text() == "Free." and not list(saved.glob("adapter*"))
    assert json.loads((saved / "hdcc.json").read_text())["model"] == "./model"
    del host
    gc.collect()
    assert not list(temporary.glob("hdcc-*"))


def test_an_adapter_is_merged_into_a_mixture_of_experts(tiny_folder, tmp_path):
    plain = logits_of(load_host(str(tiny_folder("moe")), "transformers"))
    expected = add_adapter(tiny_folder("moe"), tmp_path, target_modules=["v_proj"])
    assert np.abs(expected - plain).max() > 0.1
    merged = logits_of(load_host(str(tmp_path), "transformers"))
    np.testing.assert_allclose(merged, expected, atol=2e-3)


def test_an_adapter_that_cannot_be_merged_is_refused_with_advice(folder, tmp_path, host_name):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    unknown = transformers.OlmoConfig(vocab_size=128, num_hidden_layers=1, eos_token_id=2, **sizes)
    transformers.AutoModelForCausalLM.from_config(unknown).save_pretrained(folder)
    add_adapter(folder, tmp_path, target_modules=["v_proj"])
    with pytest.raises(HdccError, match=r"cannot merge the adapter.*merge_and_unload"):
        load_host(str(tmp_path), host_name)


def test_shards_that_an_earlier_save_left_are_not_read(folder, host_name):
    expected = logits_of(load_host(str(folder), host_name))
    earlier = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    earlier.model.norm.weight.zero_()
    earlier.save_pretrained(folder.parent / "earlier", max_shard_size="300kB")
    for path in (folder.parent / "earlier").glob("model*"):
        shutil.copy(path, folder)
    assert np.array_equal(logits_of(load_host(str(folder), host_name)), expected)


@pytest.mark.parametrize(
    "words",
    [
        "scan --length 6",
        "fit --blocks 2 --features bias -o m.npz",
        "compress --blocks 2 --effort 0.01 --held-out-passages 2 -o small",
        "compress --size 200kB --effort 0.01 --held-out-passages 2 -o small",
    ],
)
def test_the_commands_take_an_adapter_and_a_revision(folder, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    add_adapter(folder, "lora")
    name, *options = f"{words} --passages 4 --tokens 16 --host transformers --json".split()

    def run(*more):
        line = [name, "model", *options, *more]
        return json.loads(CliRunner().invoke(build(), line, catch_exceptions=False).stdout)

    with pytest.raises(HdccError, match="--revision is for a model on the Hub"):
        run("--revision", "v2")
    report = run("--adapter", "lora")
    assert report["model"]["adapter"] == "./lora"
    if "--size" in words:  # Both compiled models have the adapter, as the native control has.
        assert report["evaluation"]["results"]["against"]["kl"] < 0.002
        assert report["evaluation"]["results"]["joint"]["kl"] < 0.05
