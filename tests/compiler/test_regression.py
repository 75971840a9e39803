import numpy as np
import pytest
from hdcc.compiler.mesh.fisher import by_saliency, fisher_probe
from hdcc.compiler.mesh.regression import ReducedRank


def test_a_reduced_rank_is_the_truncated_svd_of_the_ridge_fit():
    random = np.random.default_rng(0)
    x, y, ridge = random.normal(size=(40, 6)), random.normal(size=(40, 5)), np.arange(1.0, 7)
    best = ReducedRank.solve(x.T @ x, x.T @ y, ridge)
    # A ridge is the same as one more row for each input, whose outputs are zero.
    x, y = np.vstack([x, np.diag(np.sqrt(ridge))]), np.vstack([y, np.zeros((6, 5))])
    u, sizes, v = np.linalg.svd(x @ np.linalg.lstsq(x, y)[0], full_matrices=False)
    assert best.gains == pytest.approx(sizes**2)
    fitted = x @ (best.directions[:, :2] @ best.readers[:2]).T
    assert np.allclose(fitted, u[:, :2] * sizes[:2] @ v[:2])


def test_the_probes_covariance_is_the_fisher_information():
    p, random = np.array([0.5, 0.3, 0.15, 0.05], np.float32), np.random.default_rng(0)
    probes = np.array([fisher_probe(np.log(p) + 7, random)[0] for _ in range(4000)])
    fisher = np.diag(p) - np.outer(p, p)
    assert np.allclose(probes.T @ probes / len(probes), fisher, atol=0.01)
    assert np.allclose(fisher_probe(np.log(p), random)[1], fisher.diagonal())


def test_a_neurons_saliency_is_its_curvature_times_its_squared_weights():
    curvatures = np.array([1.0, 3.0, 2.0])
    assert by_saliency(curvatures).tolist() == [1, 2, 0]
    assert by_saliency(curvatures, np.array([[2, 0], [0, 0.5], [0, -1]])).tolist() == [0, 2, 1]
