"""Models on the Hub, which a server on the loopback stands in for."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from hdcc.compiler.model.native import NativeModel, compilable_checkpoint
from hdcc.runtime import HdccError

from ...checkpoints import byte_tokenizer, edit_settings, saved, tiny_model
from .test_adapters import SOME, tuned


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Serves the folder `models/MODEL/BRANCH` as that branch of `team/MODEL`."""

    def answer(self):
        hub, path = self.server.hub, self.path.partition("?")[0].removeprefix("/api/models")
        model, route, revision, name = [*path.split("/", 5)[2:], "", "", ""][:4]
        if not (hub.models / model).is_dir():
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        branches = {sha(bytes(folder)): folder for folder in (hub.models / model).iterdir()}
        found = (c for c, folder in branches.items() if (revision or "main") in (c, folder.name))
        if (commit := next(found, None)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = {path.name: path.read_bytes() for path in branches[commit].iterdir()}
        headers = {"X-Repo-Commit": commit}
        if route == "tree":
            rows = [
                {"type": "file", "path": name, "size": len(data), "oid": sha(data)}
                for name, data in files.items()
            ]
            return 200, headers, json.dumps(rows).encode()
        if route != "resolve":
            return 200, headers, json.dumps({"id": f"team/{model}", "sha": commit}).encode()
        if hub.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        hub.sent += [name] * (self.command == "GET")
        return 200, headers | {"ETag": f'"{sha(files[name])}"'}, files[name]

    def do_GET(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = hub = SimpleNamespace(models=tmp_path / "models", gated=False, sent=[])
        hub.main = saved(tiny_model(), hub.models / "tiny/main", byte_tokenizer())
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        server.shutdown()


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
