"""What `hdcc compile` says of a checkpoint, and which files it may replace."""

import json
import subprocess
import sys

import pytest
from hdcc.runtime import load

from ..checkpoints import edit_settings, saved, tiny_mesh, tiny_model
from ..compiler.model.test_adapters import SOME, tuned


@pytest.fixture
def base(tmp_path):
    return saved(tiny_model(depth=1, context=16), tmp_path / "a/tiny")


def test_the_summary_names_the_adapter_and_the_settings_passed_over(hdcc, base, tmp_path):
    saved(tuned(base, SOME), tmp_path / "lora")
    edit_settings(base, unsloth_fixed=True)
    said = hdcc("compile a/tiny --adapter lora").out
    assert "the adapter ./lora is merged into ./tiny" in said
    assert "settings passed over: unsloth_fixed" in said
    assert "adapter:\n  name: ./lora" in hdcc("inspect model.hdc").out


def test_skipped_blocks_are_named_and_the_rest_keep_their_numbers(hdcc, tmp_path):
    saved(tiny_model(depth=4, context=16), tmp_path / "tiny")
    said = hdcc("compile tiny --skip 0-1 --skip 3").out
    assert "blocks 0-1: skipped" in said and "less the skipped blocks" in said
    stages = json.loads(hdcc("inspect model.hdc --json").out)["stages"]
    assert [stage["blocks"] for stage in stages if stage["role"] == "block"] == [[2, 2]]
    assert not hdcc("compile tiny --skip 0-3").error and not hdcc("verify model.hdc").error
    assert "--skip takes a first and a last block" in hdcc("compile tiny --skip 2,3").error
    assert "--skip is for a whole model" in hdcc("compile mesh.npz --skip 1").error


def test_the_default_name_replaces_only_the_same_model(hdcc, base, tmp_path):
    assert not hdcc("compile a/tiny").error
    assert not hdcc("compile a/tiny --weight-bits 12").error
    kept = (tmp_path / "model.hdc").read_bytes()
    model = tuned(base, SOME)
    saved(model, tmp_path / "lora")
    saved(model.merge_and_unload(), tmp_path / "b/tiny")
    for other in "b/tiny", "lora", "a/tiny --adapter lora":
        assert "model.hdc holds another model, ./tiny: give -o" in hdcc(f"compile {other}").error
    assert (tmp_path / "model.hdc").read_bytes() == kept
    assert not hdcc("compile b/tiny -o model.hdc").error


def test_a_meshs_default_name_replaces_only_a_mesh_for_the_same_blocks(hdcc, tmp_path):
    tiny_mesh((0, 1), compiled=False).save(tmp_path / "mesh.npz")
    assert not hdcc("compile mesh.npz").error and not hdcc("compile mesh.npz").error
    tiny_mesh((2, 3), compiled=False).save(tmp_path / "mesh.npz")
    assert "mesh.hdc holds a mesh for another model" in hdcc("compile mesh.npz").error
    assert load(tmp_path / "mesh.hdc").blocks == (0, 1)


def test_one_file_of_a_model_is_not_taken_for_a_mesh(hdcc, base, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0")
    assert "is a GGUF file" in hdcc("compile model.gguf").error
    for name in "model.safetensors", "config.json":
        assert "give the checkpoint's folder" in hdcc(f"compile a/tiny/{name}").error


def test_the_command_does_not_import_torch_and_leaves_transformers_whole(base, tmp_path):
    code = """
import sys
from hdcc.tools.cli.app import main
try:
    main()
except SystemExit as stop:
    assert not stop.code and "torch" not in sys.modules
import transformers
assert transformers.is_torch_available()
"""
    subprocess.run([sys.executable, "-c", code, "compile", base], cwd=tmp_path, check=True)
