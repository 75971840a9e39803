"""A compression keeps a control wherever its fitted mesh does no better on the validation text."""

import shutil
from dataclasses import replace

import pytest
import torch
from hdcc.surrogate import load_host, load_model
from hdcc.surrogate.compression import building, compress, patched
from safetensors.numpy import load_file, save_file

SAID = "the fitted mesh did not beat its controls"


@pytest.fixture(autouse=True)
def no_size_is_predicted(monkeypatch):
    monkeypatch.setattr(patched, "size_for", lambda *_: {})


def test_a_block_that_adds_nothing_is_chosen_and_skipped(job, tiny_folder, tmp_path):
    source = shutil.copytree(tiny_folder(), tmp_path / "idle")
    weights = load_file(source / "model.safetensors")
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[f"model.layers.3.{name}.weight"][:] = 0
    save_file(weights, source / "model.safetensors")
    report = compress(job(fields={"model": str(source)}, replace=1), tmp_path / "small")
    assert [(w["blocks"], w["control_kept"]) for w in report["windows"]] == [([3, 3], "skip")]
    assert report["kept"] == "skip" and report["evaluation"]["results"]["joint"]["kl"] == 0
    for name in ("README.md", "report.html"):
        assert SAID in (tmp_path / "small" / name).read_text()
    ids, native = torch.tensor([[1, 40, 50, 60]]), load_host(str(source), "transformers").model
    assert torch.equal(load_model(tmp_path / "small")(ids).logits, native(ids).logits)


def test_only_the_mesh_that_loses_gives_way_to_a_control(job, tmp_path, monkeypatch):
    fit = building.Builder._fit

    def spoiling_the_last(builder, window, *arguments):
        (mesh,), report = fit(builder, window, *arguments)
        if window == (4, 4):
            mesh = replace(mesh, weights=mesh.weights | {"D": -2 * mesh.weights["D"]})
        return [mesh], report

    monkeypatch.setattr(building.Builder, "_fit", spoiling_the_last)
    report = compress(
        job(blocks=[(1, 1), (4, 4)], budget=20_000, effort=0.03, passages=256), tmp_path / "small"
    )
    kl = {name: figures["kl"] for name, figures in report["validation"].items()}
    assert report["kept"] == "mixed" and kl.pop("mixed") < min(kl.values())
    assert set(kl) == {"fitted", "tuned", "skip", "mean"}
    first, last = (window["control_kept"] for window in report["windows"])
    assert first is None and last in ("skip", "mean")
