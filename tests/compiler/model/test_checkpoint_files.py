"""Which of a folder's files count, however the model was saved."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from hdcc.compiler.model.native import NativeModel
from hdcc.compiler.names import public_name
from hdcc.runtime import HdccError, load

from ...checkpoints import (
    VOCABULARY,
    byte_tokenizer,
    edit_settings,
    floating,
    logits_of,
    saved,
    tiny_model,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=12)
SHARDED = {"max_shard_size": "50kB"}


def other_model():
    model = tiny_model()
    with torch.no_grad():
        model.lm_head.weight.neg_()
    return model


def write_index(path, shards):
    path.write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def single_beside_shards(model, folder):
    saved(other_model(), folder, **SHARDED)
    (saved(model, folder / "new") / "model.safetensors").rename(folder / "model.safetensors")


def stale_index(model, folder):
    shards = {"model.norm.weight": "model-00009-of-00009.safetensors"}
    write_index(saved(model, folder) / "model.safetensors.index.json", shards)


def shards_beside_older_shards(model, folder):
    saved(model, folder, **SHARDED)
    older = saved(other_model(), folder / "old") / "model.safetensors"
    older.rename(folder / "model-00001-of-00001.safetensors")


def torch_file(model, folder, **options):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin", **options)


def older_torch_file(model, folder):
    torch_file(model.bfloat16(), folder, _use_new_zipfile_serialization=False)


def torch_shards(model, folder):
    model.config.save_pretrained(folder)
    tensors = model.half().state_dict()
    shards = {name: f"pytorch_model-{n % 2}.bin" for n, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save(
            {name: t for name, t in tensors.items() if shards[name] == shard}, folder / shard
        )
    write_index(folder / "pytorch_model.bin.index.json", shards)


def safetensors_beside_torch_file(model, folder):
    torch_file(other_model(), folder)
    saved(model, folder, **SHARDED)


def named_in_the_settings(model, folder):
    saved(other_model(), folder)
    (saved(model, folder / "new") / "model.safetensors").rename(folder / "tuned.safetensors")
    edit_settings(folder, transformers_weights="tuned.safetensors")


@pytest.mark.parametrize(
    "save",
    [
        single_beside_shards, stale_index, shards_beside_older_shards, torch_file, older_torch_file,
        torch_shards, safetensors_beside_torch_file, named_in_the_settings,
    ],
)  # fmt: skip
def test_the_weights_are_those_that_transformers_reads(save, tmp_path):
    save(tiny_model(), tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    np.testing.assert_allclose(floating(tmp_path, IDS), logits_of(theirs, IDS), atol=2e-4)


def test_shards_with_the_index_of_an_earlier_save_are_read_as_mlx_reads_them(tmp_path):
    index = saved(model := tiny_model(), tmp_path, **SHARDED) / "model.safetensors.index.json"
    whole = index.read_text()
    write_index(index, {"model.norm.weight": "model-00009-of-00009.safetensors"})
    np.testing.assert_allclose(floating(tmp_path, IDS), logits_of(model, IDS), atol=2e-4)
    index.write_text(whole)
    min(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(HdccError, match=r"lacks model-00001.*, which its index lists"):
        NativeModel(tmp_path)


class Touching:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_runs_no_code_and_says_when_it_needs_torch(tmp_path, monkeypatch):
    tiny_model().config.save_pretrained(tmp_path)
    torch.save({"weight": Touching(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(HdccError, match="is not a file of named tensors alone"):
        NativeModel(tmp_path)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(HdccError, match="pip install torch"):
        NativeModel(tmp_path)


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ({"a.bin": b"GGUF"}, "a.bin", "is a GGUF file: .* Give the original model"),
        ({"a.gguf": b"GGUF"}, "", "holds GGUF files"),
        ({"config.json": None}, "config.json", "give the checkpoint's folder"),
        ({}, "absent", "there is no folder"),
        ({"step-9/config.json": None}, "", "Give one of its folders, such as .*step-9"),
        ({"config.json": None}, "", "has no weights"),
        ({"config.json": b"\xff{"}, "", "is not JSON"),
        ({"config.json": None, "model.safetensors.index.json": b"{}"}, "", "has no weight_map"),
        (
            {"config.json": None, "model.safetensors": b"version https://git-lfs"},
            "",
            "git lfs pull",
        ),
    ],
)
def test_what_is_no_checkpoint_gets_a_message_that_says_what_to_do(files, given, message, tmp_path):
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data or b'{"model_type": "llama"}')
    with pytest.raises(HdccError, match=message):
        NativeModel(tmp_path / given)


@pytest.mark.parametrize(
    "name",
    [
        "https://me:secret@example.com/team/model",
        "https://me:se/cret@example.com",
        "me:secret@example.com/model",
        "https://example.com/model?token=secret",
    ],
)
def test_a_recorded_name_holds_no_password(name):
    assert "cret" not in public_name(name)


def test_a_compile_with_no_torch_is_quiet_and_a_killed_one_leaves_nothing(tmp_path):
    code = """
import os, signal, sys
sys.modules["torch"] = sys.modules["mlx"] = None
from hdcc.compiler import compile_model
from hdcc.compiler.model import packing
compile_model(sys.argv[1]).save(sys.argv[2])
packing.load_whole = lambda draft, mapped: os.kill(os.getpid(), signal.SIGKILL)
compile_model(sys.argv[1], scratch=sys.argv[3])
"""
    folder = saved(tiny_model(depth=1, context=16), tmp_path / "tiny", byte_tokenizer())
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-c", code, folder, tmp_path / "model.hdc", scratch]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, "")
    assert load(tmp_path / "model.hdc").encode("tide") == byte_tokenizer().encode("tide")
    assert sys.platform != "linux" or not list(scratch.iterdir())
