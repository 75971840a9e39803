import tracemalloc

import numpy as np
import pytest
from hdcc.surrogate.evaluation import score
from hdcc.surrogate.fitting import Recipe, controls, fit
from hdcc.surrogate.fitting.classic import bases
from hdcc.surrogate.linear.gram import Gram
from hdcc.surrogate.text.passages import Passages

WINDOW = (2, 3)


def rows_of(store, passages):
    sides = zip(*store.capture(passages, WINDOW).stream(), strict=True)
    return [
        np.concatenate([chunk.reshape(-1, 64) for chunk in side], dtype=float) for side in sides
    ]


def test_a_linear_fit_is_svd_and_ridge_on_the_training_rows(bench, host_name):
    store, split = bench(host_name)
    fitted = fit(store, split, WINDOW, Recipe(["linear"], [8]))
    candidate, w, s = (
        fitted.report["candidates"]["linear-8"],
        fitted.mesh.weights,
        fitted.mesh.scale,
    )
    errors = {entry["ridge"]: entry["endpoint_error"] for entry in candidate["ridges"]}
    assert list(errors) == [10, 80, 800, 8000]
    assert candidate["ridge"] == min(errors, key=errors.get)

    x, update = rows_of(store, split.train)
    z = np.linalg.svd(x - x.mean(0), full_matrices=False)[0][:, :8] * np.sqrt(len(x))
    directions = np.linalg.svd(update - update.mean(0), full_matrices=False)[2][:8]
    target = (update - update.mean(0)) @ directions.T @ directions
    expected = z @ np.linalg.solve(z.T @ z + candidate["ridge"] * np.eye(8), z.T @ target)
    got = ((x / s @ w["E"].T - w["c"]) @ w["C"][:, :-1].T + w["C"][:, -1]) @ w["D"].T * s
    assert np.allclose(got, expected, atol=1e-4)
    assert np.allclose(w["b"] * s, update.mean(0), atol=1e-6)


def test_a_sweep_keeps_every_candidate_and_picks_by_validation_kl(bench):
    fitted = fit(*bench(), WINDOW, Recipe(["bias", "causal", "multiscale"], [3, 16]))
    kl = {name: c["validation"]["kl"] for name, c in fitted.report["candidates"].items()}
    assert list(kl) == ["bias", "causal-3", "causal-16", "multiscale-3", "multiscale-16"]
    assert fitted.report["compared"] == len(fitted.candidates) == 5
    assert fitted.mesh is fitted.candidates[min(kl, key=kl.get)]
    assert kl["causal-16"] < kl["causal-3"] < fitted.report["skip"]["kl"]


def test_a_classic_fit_takes_the_rank_that_its_budget_allows(bench):
    fitted = fit(*bench(), WINDOW, Recipe(["causal"], budget=16_000))
    assert len(fitted.compiled.data) <= 16_000
    assert len(fitted.mesh.weights["E"]) >= 16


def test_gram_matrices_of_shards_add_up_to_the_whole():
    random = np.random.default_rng(0)
    rows, weights = random.normal(size=(6, 5, 4)), random.random((6, 5))
    merged = Gram.merge(Gram.of(rows[n::2], weights=weights[n::2]) for n in range(2))
    expected = np.cov(rows.reshape(-1, 4).T, aweights=weights.ravel(), ddof=0)
    assert np.allclose(merged.covariance, expected)


def test_memory_is_flat_at_ten_times_the_text(bench):
    def peak(count):
        tokens = np.random.default_rng(0).integers(4, 128, (count, 16))
        train = bench()[0].capture(Passages(tokens, np.arange(count), []), (0, 0))
        tracemalloc.start()
        bases(train, 1.0)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(5120) < 1.2 * peak(512)


def test_ghosted_layers_is_its_least_squares_solution(bench, host_name):
    store, split = bench(host_name)
    host, text = store.host, split.validation
    sums = controls.ghosted_gram(store.capture(text, WINDOW))
    row = score(host, text, {"a": [controls.ghosted_layers(host, WINDOW, sums)]}, 32).rows["a"]
    least = np.linalg.lstsq(*rows_of(store, text))[1].sum()
    assert row.error.sum() == pytest.approx(least, rel=1e-3)
