"""The commands take a name on the Hub, and compile a checkpoint once."""

import json

import huggingface_hub
from hdcc.runtime.model_cache import cached_models, located

from ..checkpoints import edit_settings


def test_one_command_goes_from_a_checkpoints_name_to_a_chat(hdcc, hub):
    first = hdcc("chat team/tiny --tokens 8", given=b"Hello\nAgain\n")
    assert not first.error and "compiling team/tiny" in first.warned
    [(name, row)] = json.loads(hdcc("cache --json").out)["models"].items()
    assert name == "team/tiny" and row["path"] in hdcc("cache").out
    assert hdcc(f"chat {row['path']} --tokens 8", given=b"Hello\nAgain\n").out == first.out

    hub.sent.clear()
    (hub.main / "README.md").write_text("A new card.")
    again = hdcc("generate team/tiny Hello --tokens 8 --draft team/tiny --receipt receipt.json")
    assert (again.error, again.warned, hub.sent) == (0, "", [])
    assert not hdcc("verify team/tiny --receipt receipt.json").error

    assert "not in the cache" in hdcc("cache --remove team/other").error
    assert "team/tiny" not in hdcc("cache --remove team/tiny").out
    assert "hdcc compile team/tiny" in hdcc("inspect team/tiny").error


def test_a_checkpoint_that_is_refused_leaves_nothing_in_the_cache(hdcc, hub):
    edit_settings(hub.main, hidden_act="relu2")
    assert hdcc("generate team/tiny Hello").error == 1
    assert (cached_models(), hub.sent) == ({}, ["config.json"])


def test_a_checkpoint_is_compiled_offline_and_again_when_it_changes(hdcc, hub, monkeypatch):
    revisions = []

    def compile_into(repository, revision, path):
        revisions.append(revision)
        path.write_text(revision)

    huggingface_hub.snapshot_download("team/tiny")
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert located("team/tiny", compile_into).read_text() == "main"
    for eps in 1e-4, 1e-4, 1e-3:
        edit_settings(hub.main, rms_norm_eps=eps)
        located("team/tiny", compile_into)
    assert len(revisions) == 3
    assert not hdcc("cache --clear").error and cached_models() == {}
