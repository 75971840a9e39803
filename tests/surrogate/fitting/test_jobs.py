"""What `hdcc fit` may write, and what it must leave alone."""

import resource
import shutil
from dataclasses import replace

import pytest
from hdcc.compiler import read_mesh
from hdcc.runtime import HdccError
from hdcc.surrogate import work_folder
from hdcc.surrogate.fitting import Recipe, gradient_check, jobs

CLASSIC = Recipe(["linear"], [4])
SWEEP = Recipe(["linear", "bias"], [4])


@pytest.fixture
def study(tiny_folder, tiny_text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    amounts = {"passages": 16, "validation": 2, "tokens": 16, "blend": 0.0}
    return jobs.Study(str(tiny_folder()), tiny_text, host="transformers", **amounts)


@pytest.fixture
def refused(study, tmp_path, monkeypatch):
    """Before a model is loaded, and with every file as it was."""

    def check(message, output, *arguments, **options):
        before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
        with monkeypatch.context() as patch, pytest.raises(HdccError, match=message):
            patch.setattr(jobs, "load_host", None)
            study.fit(output, (2, 3), *arguments, **options)
        assert {path: path.is_file() and path.read_bytes() for path in before} == before
        assert set(tmp_path.rglob("*")) == set(before)

    return check


def test_replacing_a_mesh_takes_overwrite(study, refused, tiny_mesh):
    tiny_mesh().save("m.npz")
    refused("m.npz holds an earlier mesh: --overwrite", "m.npz")
    study.fit("m.npz", (2, 3), CLASSIC, overwrite=True)
    assert read_mesh("m.npz").features == "linear"


def test_each_candidate_of_a_sweep_is_an_output_too(refused, tiny_mesh, tmp_path):
    tiny_mesh().save("m.linear-4.npz")
    refused("m.linear-4.npz holds an earlier mesh", "m.npz", SWEEP)
    refused("also an input", "m.npz", SWEEP, "m.linear-4.npz", overwrite=True)
    (tmp_path / "n.bias.npz").write_text("Mine.")
    refused("n.bias.npz exists, and is not a mesh", "n.npz", SWEEP, overwrite=True)


def test_no_input_and_no_file_of_another_kind_is_replaced(refused, tiny_mesh, tiny_text, tmp_path):
    tiny_mesh().save("a.npz")
    (tmp_path / "link.npz").symlink_to("a.npz")
    shutil.copy(tiny_text, "data.npz")
    (tmp_path / "new.npz.partial").write_text("Mine.")
    for name in ("a.npz", "link.npz"):
        refused("also an input", name, start="a.npz", overwrite=True)
    refused("is not a mesh", "data.npz", overwrite=True)
    refused("which is a file", "new.npz")
    refused("needs that suffix", "m.hdc")


def test_a_second_run_with_the_same_output_is_refused(refused, tmp_path):
    with work_folder.claimed(tmp_path / "m.npz"):
        refused("another run is writing m.npz", "m.npz")
    assert not list(tmp_path.iterdir())


def test_a_gradient_sweep_replaces_no_other_file(study, tmp_path, monkeypatch):
    monkeypatch.setattr(gradient_check, "TOLERANCE", 0.0)
    (tmp_path / "m.gradient.json").write_text("Mine.")
    with pytest.raises(HdccError, match="The sweep was not saved"):
        study.fit("m.npz", (2, 2), Recipe(["bias"], steps=2))
    assert (tmp_path / "m.gradient.json").read_text() == "Mine."


def test_a_disk_that_fills_names_the_file_and_the_fit_resumes(study, tiny_mesh, tmp_path):
    tiny_mesh().save("m.npz")
    before, limits = (tmp_path / "m.npz").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large: .*m\.npz"):
            study.fit("m.npz", (2, 3), CLASSIC, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "m.npz").read_bytes() == before
    study.fit("m.npz", (2, 3), CLASSIC, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["m.npz"]


def test_articles_too_short_to_fit_on_are_counted_and_said(study, tiny_text, tmp_path, capsys):
    lines = [*tiny_text.read_text().splitlines()[:6], *(f'"Short {n}."' for n in range(5))]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    replace(study, text="a.jsonl", passages=999, validation=999).fit("m.npz", (2, 3), CLASSIC)
    assert "Passed over 5 article(s)" in capsys.readouterr().err
