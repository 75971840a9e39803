"""hdcc compile, run, verify, inspect and bench, as a user calls them."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hdcc.runtime import load
from hdcc.tools.cli.app import main


@pytest.fixture
def hdcc(data, tmp_path, monkeypatch, capsys):
    for name in ("causal.npz", "multiscale.npz", "inputs.npy"):
        shutil.copy(data / name, tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["hdcc", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return SimpleNamespace(error=stop.value.code, out=capsys.readouterr().out)

    return run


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
