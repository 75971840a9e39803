import json

import pytest
from hdcc.compiler import read_mesh
from hdcc.runtime import HdccError
from hdcc.surrogate.fitting import gradient_check
from hdcc.surrogate.fitting.costs import Rates
from hdcc.surrogate.phrases import interval
from hdcc.tools.cli.app import build
from typer.testing import CliRunner

SMALL = ["--passages", 32, "--tokens", 16, "--validation", 4]


@pytest.fixture
def hdcc(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments, host="transformers"):
        words = [name, tiny_folder("llama", host), "--host", host, *SMALL, *arguments]
        result = CliRunner().invoke(build(), list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


def test_a_default_fit_needs_no_text_and_leaves_only_its_mesh(hdcc, tmp_path, host_name):
    text = hdcc("fit", "--blocks", "2-3", "--effort", 0.004, "-o", "mesh.npz", host=host_name)
    assert "written by the model" in text
    assert [path.name for path in tmp_path.iterdir()] == ["mesh.npz"]
    assert read_mesh("mesh.npz").precision["budget"] == 2 * 64 * 64
    assert "oracle, rank 64" in hdcc("diagnose", "mesh.npz", host=host_name)


def test_the_classic_study_shares_one_capture(hdcc, tiny_text, tmp_path):
    shared = "--text", tiny_text, "--cache", "cache"
    assert "Selection evidence" in hdcc("scan", "--rank", "4,8", *shared)
    sweep = "--features", "linear,causal", "--rank", 4, "--rank", 8
    report = hdcc("fit", "--blocks", "2-3", *sweep, "-o", "m.npz", *shared, "--json")
    assert report["compared"] == len(list(tmp_path.glob("m.*-*.npz"))) == 4
    assert read_mesh("m.npz").digest() == read_mesh(f"m.{report['chosen']}.npz").digest()
    trained = hdcc("fit", "--from", "m.npz", "--steps", 2, "-o", "t.npz", *shared, "--json")
    assert trained["activations"]["files_captured"] == 0
    assert not list(tmp_path.glob("cache/*.checkpoint"))
    (tmp_path / "used.json").write_text(json.dumps(trained["text"]["validation"]))
    scanned = hdcc("scan", *shared, "--exclude", "used.json", "--json")
    assert scanned["text"]["left_out"] == 2


def test_a_scan_and_a_fit_give_paired_intervals(hdcc, tiny_text):
    shared = "--text", tiny_text, "--blend", 0, "--rank", 8
    first, *others = hdcc("scan", *shared, "--json")["windows"]
    for window in others:
        skip = window["rows"]["skip"]["kl"]
        for key, other in {"minus_first": first["kl"], "minus_skip": skip}.items():
            pair = window[key]
            assert pair["kl"] == pytest.approx(window["kl"] - other)
            assert pair["kl_interval"][0] <= pair["kl"] <= pair["kl_interval"][1]
    fit = "fit", "--blocks", "2-3", "--features", "linear", *shared, "--overwrite", "-o", "m.npz"
    report = hdcc(*fit, "--json")
    assert [pair["other"] for pair in report["differences"]] == ["skip", "mean"]
    own, text = report["candidates"]["linear-8"]["validation"], hdcc(*fit)
    assert interval(own["kl_interval"]) in text
    for pair in report["differences"]:
        assert pair["kl"] == pytest.approx(own["kl"] - report[pair["other"]]["kl"])
        assert interval(pair["kl_interval"], "+.4f") in text


def test_an_estimate_follows_the_work_and_writes_nothing(hdcc, tiny_text, tmp_path, monkeypatch):
    assert hdcc("scan", "--estimate").startswith("This takes about 1 min")
    monkeypatch.setattr(Rates, "measure", lambda host: Rates(1e-5, 1e-5, 1e-10, 1e-10))

    def stages(*words):
        return hdcc(*words, "--estimate", "--json")["stages"]

    early, late = stages("fit", "--blocks", "0-1"), stages("fit", "--blocks", "4-5")
    assert early["capturing"] < late["capturing"] and early["tuning"] > late["tuning"]
    classic = stages("fit", "--blocks", "0-1", "--features", "linear", "--text", tiny_text)
    assert classic["tuning"] == 0 < classic["writing"] < early["writing"]
    assert not list(tmp_path.iterdir())
    with pytest.raises(HdccError, match="name the mesh's file with -o"):
        hdcc("fit", "--blocks", "0-1")

    expected = hdcc("scan", "--estimate", "--json")["disk_bytes"]
    hdcc("scan", "--cache", "cache")
    used = sum(path.stat().st_size for path in tmp_path.glob("cache/*"))
    assert expected == pytest.approx(used, rel=0.05)


def test_a_failed_gradient_check_is_recorded_and_saves_no_mesh(hdcc, tmp_path, monkeypatch):
    monkeypatch.setattr(gradient_check, "TOLERANCE", 0.0)
    with pytest.raises(HdccError, match=r"m\.gradient\.json"):
        hdcc("fit", "--blocks", "2", "--features", "bias", "--steps", 2, "-o", "m.npz")
    assert len(json.loads((tmp_path / "m.gradient.json").read_text())["sweep"]) == 9
    assert not (tmp_path / "m.npz").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--blocks"),
        (["--blocks", "5-6"], "has blocks 0-5"),
        (["--blocks", "2", "--rank", "65"], "model's width, 64"),
        (["--blocks", "2", "--rank", "many"], "whole numbers"),
        (["--blocks", "2", "--features", "cubic"], "no features 'cubic'"),
        (["--blocks", "2", "--budget", 100], "needs a budget of at least"),
        (["--blocks", "2", "--scored", 17], "cannot score 17"),
        (["--blocks", "2", "--rate", "nan"], "--rate"),
        (["--blocks", "2", "-o", "absent/m.npz"], "no folder"),
        (["--blocks", "2", "--text", __file__], "--text takes one path"),
    ],
)
def test_bad_requests_are_refused_and_leave_nothing(hdcc, tiny_text, tmp_path, arguments, message):
    with pytest.raises(HdccError, match=message):
        hdcc("fit", "-o", "m.npz", "--text", tiny_text, *arguments)
    assert not list(tmp_path.iterdir())
