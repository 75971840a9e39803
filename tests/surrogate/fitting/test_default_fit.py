import hashlib
import itertools
from dataclasses import replace

import numpy as np
import pytest
from hdcc.compiler import FloatProgram, Mesh, compile_mesh, read_mesh
from hdcc.compiler.mesh.features import FORMS
from hdcc.runtime import HdccError, load
from hdcc.surrogate.fitting import Recipe, Store, descent, fit, save_and_replay, scan
from hdcc.surrogate.fitting.learner import Learner
from hdcc.surrogate.fitting.sizes import size_within
from hdcc.surrogate.patching import fingerprint


def chosen(fitted):
    return fitted.report["candidates"][fitted.report["chosen"]]


def test_it_beats_skipping_and_its_own_start_within_the_budget(bench, default_fit, host_name):
    fitted = default_fit(host_name)
    start = fit(*bench(host_name), (2, 3), Recipe(budget=20_000, endpoint_steps=0, steps=0))
    assert chosen(fitted)["validation"]["kl"] < 0.9 * chosen(start)["validation"]["kl"]
    assert chosen(start)["validation"]["kl"] < fitted.report["skip"]["kl"]
    assert 18_000 < len(fitted.compiled.data) <= 20_000


def test_the_saved_mesh_compiles_with_no_options_to_its_own_bits(bench, default_fit, tmp_path):
    fitted = default_fit()
    save_and_replay(fitted.mesh, tmp_path / "mesh.npz")
    compiled = compile_mesh(tmp_path / "mesh.npz")
    assert compiled.data == fitted.compiled.data
    bits = {key: used["weight_bits"] for key, used in compiled.report["precision"].items()}
    assert bits == fitted.mesh.precision["weight_bits"] | {"Q": 8}
    # Weights off their 4-bit grids would drift by ten times this.
    assert compiled.report["probes"]["drift"] < 0.025
    x = fitted.mesh.samples
    assert load(compiled.data)(x).tobytes() == load(compiled.data, engine="literal")(x).tobytes()
    recorded = read_mesh(tmp_path / "mesh.npz").provenance["fingerprint"]
    assert recorded == fingerprint(bench()[0].host.model)


def test_the_first_token_has_its_own_update_and_enters_no_memory(default_fit):
    mesh = default_fit().mesh
    x = mesh.samples[0]
    huge = np.concatenate([x[:1] * 3000, x[1:]])
    y = FloatProgram(mesh)(x)
    assert np.array_equal(FloatProgram(mesh)(huge)[1:], y[1:])
    w, s = mesh.weights, mesh.scale
    read = w["P"] @ np.append(x[0] / s, 1)
    assert np.allclose(y[0] - x[0], (w["b_first"] + w["Q"] @ read) * s, atol=1e-5)
    changed = np.concatenate([x[:1], -x[1:2], x[2:]])
    assert not np.array_equal(FloatProgram(mesh)(changed)[2], y[2])


def test_an_interrupted_fit_resumes_to_the_same_mesh(bench, tmp_path, monkeypatch):
    store, split = bench()
    recipe = Recipe(budget=16_000, endpoint_steps=8, steps=4)
    whole = fit(Store(store.host, tmp_path / "whole"), split, (2, 3), recipe)
    monkeypatch.setattr(descent, "SECONDS_BETWEEN_SAVES", 0)
    advance, calls = descent.advance, itertools.count()

    def failing(*arguments):
        if next(calls) in (3, 12):
            raise KeyboardInterrupt
        advance(*arguments)

    monkeypatch.setattr(descent, "advance", failing)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit(Store(store.host, tmp_path / "broken"), split, (2, 3), recipe)
    resumed = fit(Store(store.host, tmp_path / "broken"), split, (2, 3), recipe)
    assert resumed.mesh.digest() == whole.mesh.digest()
    assert chosen(resumed)["outputs"]["resumed_at"] == 3
    assert resumed.report["activations"]["files_captured"] == 0


@pytest.mark.parametrize("features", ["gated", "normalised"])
@pytest.mark.parametrize(("width", "budget"), [(64, 8192), (72, 30_000), (256, 131_072)])
def test_the_planned_size_keeps_the_budget(bench, features, width, budget):
    random = np.random.default_rng(0)
    samples = random.normal(size=(2, 16, width)).astype(np.float32)
    blank = Mesh("bias", {"b": np.zeros(width)}, 1.0, samples=samples)
    size = size_within(features, blank, budget)
    weights = {key: random.normal(size=s) / np.sqrt(s[-1]) for key, s in size.shapes.items()}
    assert weights.keys() == {*FORMS[features].required, *FORMS[features].vectors}
    mesh = replace(blank, features=features, weights=weights, precision={"budget": budget})
    learner = Learner(bench()[0].host, mesh)
    learner.quantise(size.bits)
    assert len(compile_mesh(learner.mesh()).data) <= budget


def test_a_feature_set_with_no_rule_for_its_size_is_refused(monkeypatch):
    monkeypatch.setitem(FORMS, "new", FORMS["gated"])
    with pytest.raises(HdccError, match="cannot size a new mesh"):
        size_within("new", Mesh("bias", {"b": np.zeros(64)}, 1.0), 50_000)


def test_a_gated_mesh_with_no_first_token_path_keeps_its_bits():
    """The hash is of the outputs that the first release gave."""
    random = np.random.default_rng(0)
    shapes = FORMS["gated"].shapes({"E": (8, 16), "G": (8, 8), "M": (4, 8)})
    weights = {key: random.integers(-8, 9, shape) / 16 for key, shape in shapes.items()}
    x = (random.integers(-64, 65, (6, 16)) / 32).astype(np.float32)
    y = load(compile_mesh(Mesh("gated", weights, 1.0)).data)(x)
    assert hashlib.sha256(y.tobytes()).hexdigest()[:16] == "78fc653a67d5a537"


def test_little_text_is_not_trained_on_again_and_again(bench):
    fitted = fit(*bench(), (2, 3), Recipe(budget=16_000, steps=0))
    assert sum(stage["steps"] for stage in chosen(fitted)["endpoints"]) == 16 * 96 * 32 // 2048


def test_a_hopeless_budget_is_refused_before_the_capture(bench, tmp_path):
    store = Store(bench()[0].host, tmp_path)
    with pytest.raises(HdccError, match="needs a budget of at least"):
        fit(store, bench()[1], (2, 3), Recipe(budget=3000))
    assert store.captured == 0


@pytest.mark.parametrize("window", [(0, 0), (4, 5), (0, 5)])
def test_windows_at_the_ends_of_the_model(bench, window):
    fitted = fit(*bench(), window, Recipe(budget=20_000, endpoint_steps=10, steps=1))
    assert chosen(fitted)["validation"]["kl"] < fitted.report["skip"]["kl"]


def test_a_scan_ranks_every_window_by_kl(bench, host_name):
    report = scan(*bench(host_name), 2, [4, 32]).report
    windows = report["windows"]
    assert sorted(w["blocks"] for w in windows) == [[n, n + 1] for n in range(5)]
    assert [w["kl"] for w in windows] == sorted(w["rows"]["rank-32"]["kl"] for w in windows)
    assert report["evidence"] == "selection"
    for window in windows:
        errors = [row["train_endpoint_error"] for row in window["rows"].values()]
        assert errors == sorted(errors, reverse=True)
        assert window["rows"]["skip"]["endpoint_error"] == pytest.approx(1)
