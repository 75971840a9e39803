from dataclasses import replace

import numpy as np
import pytest
from hdcc.compiler import compile_mesh
from hdcc.runtime import HdccError, load
from hdcc.surrogate.evaluation import score
from hdcc.surrogate.fitting import (
    GradientError,
    Recipe,
    Source,
    Store,
    Training,
    fit,
    refine,
    replacement,
    sensitivity,
    split_text,
    tune,
)
from hdcc.surrogate.fitting.descent import batch_at
from hdcc.surrogate.fitting.gradient_check import check_gradient
from hdcc.surrogate.fitting.learner import Learner


def training_of(fitted):
    return fitted.report["candidates"][fitted.report["best_fit"]]["outputs"]


def test_any_mesh_trains_and_its_gradient_is_checked_first(bench, tiny_mesh, host_name):
    store, split = bench(host_name)
    bias = fit(store, split, (2, 3), Recipe(["bias"])).mesh
    bias = replace(bias, weights={"b": -bias.weights["b"]})
    for mesh in (tiny_mesh(), bias):
        report = training_of(refine(store, split, mesh, Training(steps=6, rate=0.1)))
        assert report["validation"][-1]["kl"] < 0.9 * report["validation"][0]["kl"]
        assert report["kept_step"] == 6
        assert sum(entry["agrees"] for entry in report["gradient_check"]["sweep"]) >= 2


def test_step_zero_is_kept_when_training_only_harms(bench, default_fit):
    mesh = default_fit().mesh
    fitted = refine(*bench(), mesh, Training(steps=3, rate=5.0))
    assert training_of(fitted)["kept_step"] == 0
    assert fitted.mesh.digest() == mesh.digest()


def test_a_mesh_on_grids_starts_training_from_its_own_weights(bench, default_fit):
    mesh = default_fit().mesh
    again = Learner(bench()[0].host, mesh).mesh()
    for key, weight in mesh.weights.items():
        assert np.allclose(again.weights[key], weight, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("share", [0.0, 0.8, 1.2])
def test_a_wrong_gradient_halts_with_its_sweep(bench, host_name, share):
    host = bench(host_name)[0].host

    def loss(weights):
        value = (weights["w"] ** 2).sum()
        return share * value + (1 - share) * host.constant(value)

    with pytest.raises(GradientError) as caught:
        check_gradient(host, loss, {"w": host.array(np.ones(4))})
    ratios = [entry["ratio"] for entry in caught.value.record["sweep"]]
    assert ratios == (pytest.approx([1 / share] * 9, rel=0.01) if share else [])


def test_a_four_bit_mlx_model_passes_the_gradient_check(tiny_host, tiny_text, tmp_path):
    store = Store(tiny_host("qwen3_5", "mlx", bits=4, fast=True), tmp_path)
    split = split_text(store, Source.read(tiny_text), 32, 16, validation=2)
    fitted = fit(store, split, (3, 4), Recipe(endpoint_steps=2, steps=1))
    assert training_of(fitted)["gradient_check"]["passed"]
    assert len(fitted.compiled.data) <= 2 * 64 * 64


def test_windows_fit_on_the_altered_trajectory_and_tune_together(bench, default_fit):
    store, split = bench()
    host, first = store.host, default_fit()
    upstream = [load(first.compiled.data)]
    altered, native = (store.capture(split.validation, (5, 5), up) for up in (upstream, []))
    (x, y), run = altered.read(range(8)), host.start(split.validation.tokens)
    entering = upstream[0](host.numpy(run.run(run.embedded, 0, 2)))
    assert np.array_equal(x, host.numpy(run.run(host.array(entering), 4, 5)))
    assert np.array_equal(y, native.read(range(8))[1])

    second = fit(store, split, (5, 5), Recipe(endpoint_steps=2, steps=0, budget=16_000), upstream)
    meshes, report = tune(store, split, [first.mesh, second.mesh], Training(steps=9, rate=0.003))
    assert report["kept_step"] > 0
    assert {m.digest() for m in meshes}.isdisjoint({first.mesh.digest(), second.mesh.digest()})
    row = [replacement(host, load(compile_mesh(mesh).data)) for mesh in meshes]
    kl = score(host, split.validation, {"joint": row}, split.scored).rows["joint"].kl.mean()
    assert kl == pytest.approx(min(seen["kl"] for seen in report["validation"]), rel=0.02)
    with pytest.raises(HdccError, match="overlap"):
        tune(store, split, [first.mesh, first.mesh])


def test_every_pass_has_each_passage_once():
    shuffled = np.concatenate([batch_at(step, 4, 10, [7]) for step in range(5)]).reshape(2, 10)
    assert (np.sort(shuffled) == np.arange(10)).all()
    assert (shuffled[0] != shuffled[1]).any()


def test_the_shortlist_has_the_batchs_tokens_then_the_commonest(bench, monkeypatch):
    monkeypatch.setattr(sensitivity, "SHORTLIST", 3)
    store, split = bench()
    listed = sensitivity.Shortlist(store.host, split.train).for_batch(np.array([[9, 5, 9]]))
    assert listed.tolist() == [5, 9, np.bincount(np.concatenate(split.train.chunks, None)).argmax()]
