"""`compress` to a size: its folder, its report, and the user's text."""

import json
import re
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hdcc.compiler.sizing import compile_within
from hdcc.compiler.sizing.meshes import PlannedMesh
from hdcc.runtime import HdccError, load
from hdcc.surrogate import Protocol, evaluate, read_articles
from hdcc.surrogate.compression import Size, compress, estimate
from hdcc.surrogate.compression.sized import size_for
from hdcc.surrogate.compression.workspace import Workspace
from hdcc.surrogate.fitting.costs import LIBRARY_BYTES
from hdcc.surrogate.phrases import instead_of_replacing
from hdcc.surrogate.report import render
from hdcc.tools.cli.app import build
from typer.testing import CliRunner

SIZE = Size("200kB", effort=0.03)


@pytest.fixture(scope="module")
def sized(job, tmp_path_factory):
    """The job, its folder and its report."""
    asked, folder = (
        replace(job(replace=1), request=SIZE),
        tmp_path_factory.mktemp("sized") / "small",
    )
    return asked, folder, compress(asked, folder)


def test_the_folder_holds_the_model_that_was_scored_beside_its_control(sized):
    _, folder, report = sized
    names = {"model.hdc", "hdcc.json", "README.md", "report.html", "report.json"}
    assert {path.name for path in folder.parent.rglob("*")} == names | {"small"}
    assert json.loads((folder / "report.json").read_text()) == report
    model, results = load(folder), report["evaluation"]["results"]
    assert 170_000 < model.size == report["size"]["after"] <= 200_000
    assert results["joint"]["artifact"]["sha256"] == model.digest == report["frozen"]["sha256"]
    assert f"native model's {report['size']['before']:,}" in report["verdict"]["summary"]
    assert results["against"]["kl"] < results["joint"]["kl"]
    assert results["against"]["artifact"]["bytes"] > model.size
    page = (folder / "report.html").read_text()
    assert f"The plan: {report['plan']['weight_bits']:.2f} bits a weight" in page
    assert "plain 8-bit" in page


def test_the_text_is_not_in_the_folder_and_is_never_scored_as_held_out(sized, tiny_text):
    asked, folder, report = sized
    everything = b"".join(path.read_bytes() for path in folder.iterdir())
    articles = read_articles(tiny_text)
    assert not any(article.text[:12].encode() in everything for article in articles)
    assert str(folder.parent.parent).encode() not in everything
    text = report["selection"]["text"]
    used = {*text["train"]["manifest"], *text["validation"]["manifest"]}
    assert used
    assert not used & set(report["evaluation"]["text"]["manifest"])
    fitted = [article for article in articles if article.sha256 in used]
    with pytest.raises(HdccError, match="--allow-seen"):
        evaluate(asked.model, folder, text=fitted, protocol=asked.protocol)


def test_with_no_host_the_model_is_the_same_and_is_not_said_to_be_scored(
    sized, tmp_path, monkeypatch
):
    asked, folder, _ = sized
    monkeypatch.setitem(sys.modules, "accelerate", None)
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    report = compress(replace(asked, host=None), tmp_path / "small")
    assert load(tmp_path / "small").digest == load(folder).digest
    assert "evaluation" not in report and not (tmp_path / "small/report.html").exists()
    assert "not been scored on held-out text" in (tmp_path / "small/README.md").read_text()
    with pytest.raises(HdccError, match="needs the mlx extra"):
        compress(replace(asked, host="mlx"), tmp_path / "other")


def test_the_command_with_no_size_replaces_an_earlier_result(sized, tmp_path, monkeypatch):
    asked, folder, _ = sized
    monkeypatch.setattr("hdcc.surrogate.report.write_report", lambda *_: None)
    monkeypatch.setattr(Protocol, "of", partial(Protocol.of, slices=False, speed=False))
    shutil.copytree(folder, output := tmp_path / "small")
    (output / "notes.txt").write_text("mine")
    words = f"compress {asked.model} -o {output} --effort 0.02 --tokens 16 --held-out-passages 4"
    words += " --gate-kl 0.02 --gate-agreement 0 --overwrite"
    result = CliRunner().invoke(build(), words.split(), catch_exceptions=False)
    assert "Bits a weight" in result.stdout
    record = load(output).provenance
    assert 0.002 < record["probes"]["kl"] <= 0.02
    assert "fitting" not in record
    assert (output / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--size 1kB", "needs at least"),
        ("--size big", "--size is a number of bytes"),
        ("--size 1MB --replace 1", "--replace is for replacing blocks"),
        ("--no-meshes --blocks 1-2", "--no-meshes is for a whole model"),
        ("--size 1MB --effort 1e308", "--effort must be above 0"),
    ],
)
def test_what_cannot_be_done_is_refused_and_leaves_nothing(options, message, tiny_folder, tmp_path):
    words = f"compress {tiny_folder()} -o {tmp_path / 'small'} {options}".split()
    with pytest.raises(HdccError, match=message):
        CliRunner().invoke(build(), words, catch_exceptions=False)
    assert not list(tmp_path.iterdir())


def test_a_replacement_says_what_size_would_have_its_kl(finished, job):
    folder, report = finished()
    rival, asked = report["with_size"], job(replace=1)
    assert rival["kl"] == report["evaluation"]["results"]["joint"]["kl"]
    for name in "report.html", "README.md":
        assert f"one file of about {rival['bytes'] / 1e6:.2f} MB" in (folder / name).read_text()
    made = compile_within(asked.model, rival["bytes"], effort=0.03, meshes=False)
    assert made.report["probes"]["kl"] < 3 * rival["kl"]


def test_a_model_that_cannot_be_compiled_has_no_size_and_names_no_path(job, tmp_path):
    with closing(Workspace(tmp_path / "small", False)) as work:
        work.open([])
        found = size_for(replace(job(replace=1), model=str(tmp_path)), 0.1, np.ones((2, 8)), work)
    assert instead_of_replacing({"with_size": found}) == [
        "`--size` is no rival here: it cannot compile this model."
    ]


def test_the_estimate_of_scoring_counts_the_three_models_that_it_holds(sized, monkeypatch):
    monkeypatch.setattr("hdcc.compiler.sizing.costs.BASE_BYTES", -LIBRARY_BYTES)
    results = sized[2]["evaluation"]["results"]
    held = sized[2]["size"]["before"] + sum(row["bytes_added"] for row in results.values())
    assert estimate(sized[0])["memory_bytes"] - LIBRARY_BYTES == pytest.approx(held, rel=0.1)


def test_the_strip_marks_each_mesh(sized):
    meshes = PlannedMesh("attention", 0, 0, 8), PlannedMesh("window", 2, 3, 16)
    plan = sized[2]["plan"] | {"meshes": [mesh._asdict() for mesh in meshes]}
    page = render(sized[2] | {"plan": plan})
    assert re.findall(r'<b class="marked ?(\w*)"', page)[:5] == ["half", "", "window", "window", ""]
    assert "A mesh replaces each of these windows: 2-3 (rank 16)." in page


def test_a_quantised_checkpoint_is_scored_on_mlx(job, tiny_folder, tmp_path):
    asked = job("mlx", {"model": str(tiny_folder("llama", "mlx", 8))}, replace=1)
    report = compress(replace(asked, request=SIZE), tmp_path / "small")
    results = report["evaluation"]["results"]
    assert load(tmp_path / "small").size <= 200_000
    assert (
        results["against"]["kl"]
        < results["joint"]["kl"]
        < 2 * report["validation"]["rounded"]["kl"]
    )
