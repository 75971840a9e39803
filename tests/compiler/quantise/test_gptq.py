"""Error feedback, for any codebook, and the Hessian's prior."""

import numpy as np
import pytest
from hdcc.compiler.quantise import affine
from hdcc.compiler.quantise.codebook import EVEN_LEVELS, EvenLevels
from hdcc.compiler.quantise.gptq import ldl, ldlq
from hdcc.compiler.quantise.hadamard import Rotation


def correlated(random, width):
    rows = random.normal(size=(400, 20)) @ random.normal(size=(20, width))
    return (rows.T @ rows / 400 + np.eye(width)).astype(np.float32)


def round_to_odd(weights, targets, feedback, bits, rounded):
    for column in range(len(weights)):
        rounded[column] = 2 * np.floor(targets[column] / 2) + 1
        for later in range(column + 1, len(weights)):
            targets[later] += (weights[column] - rounded[column]) * feedback[column, later]


class OddLevels(EvenLevels):
    round_run = staticmethod(round_to_odd)


@pytest.mark.parametrize(("codebook", "spacing"), [(EVEN_LEVELS, 1), (OddLevels(), 2)])
def test_each_weight_makes_up_for_those_before_it_on_both_sides(codebook, spacing):
    random = np.random.default_rng(0)
    inputs, outputs = correlated(random, 130), correlated(random, 70)
    (across, _), (down, _) = ldl(inputs), ldl(outputs)
    scaled, bits = random.normal(0, 5, (70, 130)).astype(np.float32), np.full(70, 8)
    factors = (np.eye(130, dtype="f"),), (across,), (across, down)
    levels = [ldlq(scaled, bits, codebook, *given) for given in factors]
    assert all(((own + 1) % spacing == 0).all() for own in levels)
    plain, one, both = (scaled - own for own in levels)
    for left in plain, one @ across, down.T @ both @ across:
        assert np.abs(left).max() < 0.501 * spacing
    costs = [np.trace(error @ inputs @ error.T @ outputs) for error in (plain, one, both)]
    assert costs[2] < 0.6 * costs[1] < 0.3 * costs[0]


def test_rounding_in_bands_is_rounding_the_whole(monkeypatch):
    random = np.random.default_rng(0)
    weight, bits = random.standard_normal((50, 192), "f"), random.integers(3, 7, 50)
    factors, first_mean = [ldl(correlated(random, 192))[0]], random.standard_normal(192, "f")
    calibration = affine.Calibration(Rotation.of_signs(192), factors, first_mean)
    whole = affine.quantise_affine(weight, bits, EVEN_LEVELS, calibration)
    monkeypatch.setattr(affine, "BAND_WEIGHTS", 16 * 192)
    banded = affine.quantise_affine(weight, bits, EVEN_LEVELS, calibration)
    assert np.mean(banded.matrix.weights == whole.matrix.weights) > 0.99
    wanted = whole.first_correction
    assert np.allclose(banded.first_correction, wanted, atol=0.05 * wanted.std())


def test_independent_channels_have_this_covariance_once_rotated():
    variances = np.random.default_rng(0).uniform(size=150).astype("f")
    rotation, part = Rotation.of_signs(150), slice(50, 170)
    expected = rotation.hadamard(rotation.hadamard(np.diag(variances)).T)[part, part]
    np.testing.assert_allclose(rotation.covariance(variances, part), expected, atol=1e-4)
