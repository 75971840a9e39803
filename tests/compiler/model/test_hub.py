"""Models on the Hub, which a server on the loopback stands in for."""

import huggingface_hub
import pytest
from hdcc.compiler.model.native import NativeModel, compilable_checkpoint
from hdcc.runtime import HdccError

from ...checkpoints import edit_settings, saved, tiny_model
from ...mock_hub import sha
from .test_adapters import SOME, tuned


def test_only_the_weights_that_are_read_are_fetched_and_only_once(hub, capfd):
    for name in "model-00001-of-00001.safetensors", "pytorch_model.bin", "training.json":
        (hub.main / name).write_text("unread")
    first = compilable_checkpoint("team/tiny")
    assert set(hub.sent) == {
        "config.json", "generation_config.json", "model.safetensors", "tokenizer.json",
        "tokenizer_config.json", "chat_template.jinja",
    }  # fmt: skip
    hub.sent.clear()
    capfd.readouterr()
    assert compilable_checkpoint("team/tiny") == first
    assert not hub.sent and capfd.readouterr() == ("", "")


def test_no_weights_are_fetched_for_settings_that_are_refused(hub):
    edit_settings(hub.main, hidden_act="relu2")
    with pytest.raises(HdccError, match="hidden_act"):
        compilable_checkpoint("team/tiny")
    assert hub.sent == ["config.json"]


def test_a_revision_is_fetched_and_its_commit_recorded(hub):
    older = saved(tiny_model(depth=1), hub.models / "tiny/step1")
    native = NativeModel(compilable_checkpoint("team/tiny", "step1"))
    assert (native.depth, native.source["revision"]) == (1, sha(bytes(older)))
    assert compilable_checkpoint("team/tiny").revision == sha(bytes(hub.main))
    with pytest.raises(HdccError, match="has no revision step2"):
        compilable_checkpoint("team/tiny", "step2")
    with pytest.raises(HdccError, match="--revision is for a model on the Hub"):
        compilable_checkpoint(older, "step1")


def test_an_adapter_on_the_hub_brings_its_base_at_the_revision_that_it_names(hub):
    older = saved(tiny_model(depth=1), hub.models / "tiny/step1")
    adapter = saved(tuned(older, SOME), hub.models / "lora/main")
    base = {"base_model_name_or_path": "team/tiny", "revision": "step1"}
    edit_settings(adapter, file="adapter_config.json", **base)
    alone = compilable_checkpoint("team/lora")
    assert alone == compilable_checkpoint("team/tiny", "step1", "team/lora")
    recorded = {"name": "team/lora", "revision": sha(bytes(adapter)), "base": "team/tiny"}
    assert NativeModel(alone).source["adapter"] == recorded


def test_a_model_that_another_tool_fetched_is_found_offline(hub, monkeypatch):
    (hub.main / "README.md").write_text("A model.")
    folder = huggingface_hub.snapshot_download("team/tiny", ignore_patterns="*.md")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    checkpoint = compilable_checkpoint("team/tiny")
    assert checkpoint.folder.samefile(folder)
    checkpoint.weights[0].unlink()
    with pytest.raises(HdccError, match="go online to fetch the rest"):
        compilable_checkpoint("team/tiny")
    with pytest.raises(HdccError, match=r"HF_HUB_OFFLINE is set.*unset it"):
        compilable_checkpoint("team/other")


def test_a_model_that_cannot_be_had_gets_a_message_that_says_what_to_do(hub):
    (hub.models / "gguf/main").mkdir(parents=True)
    (hub.models / "gguf/main/q4.gguf").write_text("GGUF")
    for name, message in [
        ("team/gguf", "holds GGUF files"),
        ("team/absent", "check the name, and if the model is private, log in"),
        ("a/b/c", "which is owner/model"),
    ]:
        with pytest.raises(HdccError, match=message):
            compilable_checkpoint(name)
    hub.gated = True
    with pytest.raises(HdccError, match=r"is gated: ask for access .* `hf auth login`"):
        compilable_checkpoint("team/tiny")
