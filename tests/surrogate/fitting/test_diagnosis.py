from dataclasses import replace

import numpy as np
import pytest
from hdcc.runtime import HdccError
from hdcc.surrogate.fitting import diagnose
from hdcc.surrogate.fitting.diagnosis import column_space, split_error


@pytest.mark.parametrize("rank", [8, 3, 0])
def test_the_split_is_exact_for_decoders_of_any_rank(tiny_mesh, rank):
    random, mesh = np.random.default_rng(0), tiny_mesh()
    decoder = mesh.weights["D"][:, :rank] @ random.normal(size=(rank, 8))
    mesh = replace(mesh, weights=mesh.weights | {"D": decoder}, scale=2.0)
    x, update = random.normal(size=(2, 3, 20, 64))
    basis = column_space(mesh)
    parts = split_error(mesh, basis, x, update).describe()
    target = (update - 2 * mesh.weights["b"]).reshape(-1, 64)
    best = decoder @ np.linalg.lstsq(decoder, target.T)[0]
    assert basis.shape[1] == rank
    assert parts["outside"] == pytest.approx(np.square(target - best.T).sum(), rel=1e-10)
    assert parts["outside"] + parts["inside"] == pytest.approx(parts["total"], rel=1e-12)


def test_a_wrong_projector_fails_the_check(tiny_mesh):
    x, update = np.random.default_rng(0).normal(size=(2, 3, 20, 64))
    with pytest.raises(HdccError, match="miss its total"):
        split_error(tiny_mesh(), np.eye(64)[:, :8], x, update).describe()


def test_a_renamed_copy_is_diagnosed_once_it_is_named(bench, tiny_mesh):
    store, split = bench("transformers")
    mesh = tiny_mesh(model="someone/original")
    with pytest.raises(HdccError, match="--name"):
        diagnose(store, split, mesh, ranks=[2])
    assert diagnose(store, split, mesh, ranks=[2], name="someone/original")["mesh"]["kl"] > 0


def test_the_ladder_descends_to_the_native_model(bench, tiny_mesh, host_name):
    report = diagnose(*bench(host_name), tiny_mesh(), ranks=[2, 16, 64])
    residuals = [rung["endpoint_error"] for rung in report["ladder"]]
    assert residuals == sorted(residuals, reverse=True)
    assert all(rung["oracle"] for rung in report["ladder"])
    assert report["ladder"][-1]["kl"] < 1e-6 < report["ladder"][1]["kl"]
    parts = report["error_split"]["validation"]
    assert parts["endpoint_error"] == pytest.approx(report["mesh"]["endpoint_error"], rel=1e-4)
    outside = (parts["outside"] / parts["update"]) ** 0.5
    assert outside == pytest.approx(report["decoder_oracle"]["endpoint_error"], rel=1e-4)
