"""The commands on a mesh, and on a folder of meshes, as a user calls them."""

import json
import os
import shutil
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from hdcc.runtime import load
from hdcc.runtime.fast.native import DISTRIBUTION
from hdcc.runtime.format.artifact import encode


@pytest.fixture(autouse=True)
def meshes(data, tmp_path):
    for name in ("causal.npz", "multiscale.npz", "inputs.npy"):
        shutil.copy(data / name, tmp_path)


def test_the_main_job(hdcc, real_inputs):
    compiled = hdcc("compile causal.npz --inputs inputs.npy")
    assert not compiled.error
    assert "calibrated on 64 tokens" in compiled.out and "not calibrated on" in compiled.out
    for engine in ("fast", "literal"):
        assert not hdcc(f"run causal.hdc inputs.npy -o y.npy --engine {engine}").error
        assert np.load("y.npy").tobytes() == load("causal.hdc")(real_inputs).tobytes()
    assert not hdcc("verify causal.hdc --inputs inputs.npy").error

    listing = hdcc("inspect causal.hdc").out
    assert "prefix_mean" in listing and "-16 to 16" in listing and "SmolLM2-135M" in listing
    report = json.loads(hdcc("inspect causal.hdc --json").out)
    assert 0.97 < sum(op["payload"] for op in report["operations"]) / report["bytes"] < 1
    again = json.loads(hdcc("compile causal.npz --inputs inputs.npy -o again.hdc --json").out)
    assert again["sha256"] == report["sha256"]

    timings = json.loads(hdcc("bench causal.hdc --tokens 3 --json").out)["timings"]
    assert [(row["sequences"], row["tokens"]) for row in timings] == [(1, 3), (16, 1)]


def test_expect_catches_another_reading_of_the_formula(hdcc, data, tmp_path):
    np.save("y.npy", np.load(data / "expected.npz")["causal"])
    wrong = hdcc("compile causal.npz --features multiscale --inputs inputs.npy --expect y.npy")
    assert "differ from the floating mesh" in wrong.error and "token 0" in wrong.error
    assert not (tmp_path / "causal.hdc").exists()
    assert "your outputs match" in hdcc("compile causal.npz --inputs inputs.npy --expect y.npy").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile absent.npz", "absent.npz"),
        ("compile old.hdc -o new.hdc", "is a compiled artifact"),
        ("compile inputs.npy", "not a readable .npz"),
        ("compile causal.npz --inputs narrow.npy", "narrow.npy: the input has shape [4, 575]"),
        ("compile causal.npz --inputs nan.npy", "token 0, channel 0 is nan"),
        ("compile causal.npz --inputs causal.npz", "not a readable .npy"),
        ("compile causal.npz --expect inputs.npy", "--expect needs the --inputs"),
        ("compile causal.npz --scale 100", "power of two"),
        ("compile causal.npz --weight-bits 1", "2 to 16"),
        ("compile causal.npz --max-drift 0", "above zero"),
        ("compile causal.npz --key bias", "b=bias"),
        ("compile causal.npz -o causal.npz", "also an input"),
        ("compile causal.npz -o nowhere/a.hdc", "no folder"),
        ("inspect causal.npz", "compile it first"),
    ],
)
def test_an_error_is_one_message_and_leaves_no_file(hdcc, tmp_path, line, message):
    np.save("narrow.npy", np.zeros((4, 575)))
    np.save("nan.npy", np.full((4, 576), np.nan))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    failed = hdcc(line)
    assert message in failed.error and not failed.out
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_recompiling_disturbs_neither_a_loaded_program_nor_on_failure_the_file(
    hdcc, real_inputs, tmp_path, monkeypatch
):
    hdcc("compile causal.npz -o mesh.hdc")
    program = load("mesh.hdc")
    expected = program(real_inputs)
    hdcc("compile multiscale.npz -o mesh.hdc")
    assert np.array_equal(program(real_inputs), expected)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    assert "No space left" in hdcc("compile causal.npz -o mesh.hdc").error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_version(hdcc):
    assert hdcc("--version").out == f"hdcc {version(DISTRIBUTION)}\n"


def test_bare_float32_is_read_as_an_exported_mesh_writes_it(hdcc, causal, real_inputs):
    Path("mesh.hdc").write_bytes(causal)
    real_inputs[0].tofile("x.f32")
    y = load(causal)(real_inputs[0])
    y.tofile("y.f32")
    line = "verify mesh.hdc --inputs x.f32 --outputs y.f32"
    assert "every bit agrees" in hdcc(line).out
    y.view(np.uint32)[3, 9] ^= 1
    y.tofile("y.f32")
    wrong = hdcc(line)
    assert wrong.error == 1 and "token 3, channel 9" in wrong.out
    Path("y.f32").write_bytes(y.tobytes()[:-1])
    assert "not rows of 576 float32" in hdcc(line).error


@pytest.mark.parametrize("windows", [["14-15"], ["9-9", "14-15"]])
def test_a_result_folder_stands_for_its_meshes(hdcc, causal, windows):
    Path("small/meshes").mkdir(parents=True)
    Path("small/hdcc.json").write_text("{}")
    for window in windows:
        Path(f"small/meshes/{window}.hdc").write_bytes(causal)
    np.save("x.npy", np.load("inputs.npy")[0, :1])
    for line in "inspect small", "verify small", "bench small --tokens 2":
        report = json.loads(hdcc(f"{line} --json").out)
        assert [Path(path).stem for path in report.get("meshes", windows[-1:])] == windows
    assert hdcc("inspect small").out.count("prefix_mean") == len(windows)
    for line, made in [
        ("run small x.npy -o y.npy", "y.npy"),
        ("trace small x.npy -o trace --no-counts", "trace/output.npy"),
        ("export small -o c", "c/c_artifact.c"),
        ("verify small --inputs x.npy --outputs y.npy", "y.npy"),
    ]:
        error = hdcc(line).error
        assert "several" in error if windows[1:] else not error
        assert Path(made).exists() == (len(windows) == 1)
    assert ("several" if windows[1:] else "is a mesh") in hdcc("chat small").error


@pytest.mark.parametrize(
    "line", ["inspect", "verify", "bench", "run x.npy -o y.npy", "trace x.npy -o t", "export -o c"]
)
def test_a_folder_that_is_no_result_is_named(hdcc, line):
    command, _, rest = line.partition(" ")
    Path("empty").mkdir()
    assert "empty is a folder, and not a result" in hdcc(f"{command} empty {rest}").error


def test_a_mesh_whose_model_is_a_path_on_another_machine_still_serves(hdcc, causal):
    moved = replace(load(causal).artifact, model="/home/someone/models/SmolLM2-135M")
    Path("mesh.hdc").write_bytes(encode(moved))
    assert moved.model in hdcc("inspect mesh.hdc").out
    for line in "verify mesh.hdc", "run mesh.hdc inputs.npy -o y.npy", "export mesh.hdc -o c":
        assert not hdcc(line).error
