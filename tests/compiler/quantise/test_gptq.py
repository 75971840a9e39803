"""Error feedback, for any codebook, and the Hessian's prior."""

import numpy as np
from hdcc.compiler.quantise import affine
from hdcc.compiler.quantise.codebook import EVEN_LEVELS, TRELLIS
from hdcc.compiler.quantise.gptq import column_factor, ldl, ldlq
from hdcc.compiler.quantise.hadamard import Rotation


def correlated(random, width):
    rows = random.normal(size=(400, 20)) @ random.normal(size=(20, width))
    return (rows.T @ rows / 400 + np.eye(width)).astype(np.float32)


def errors_of(codebook, bits, width):
    """With no feedback, GPTQ and YAQA; their costs; and the two factors."""
    random = np.random.default_rng(0)
    inputs, outputs = correlated(random, width), correlated(random, 70)
    across, (down, _) = column_factor(inputs), ldl(outputs)
    scaled = random.normal(0, 30 if codebook.codes else 5, (70, width)).astype(np.float32)
    factors = ([np.eye(width, dtype="f")],), ([across],), ([across], down)
    errors = [scaled - ldlq(scaled, np.full(70, bits), codebook, *own)[0] for own in factors]
    costs = [np.trace(error @ inputs @ error.T @ outputs) for error in errors]
    in_order = np.argsort(np.arange(width) % 4, kind="stable")
    plain, one, both = (error[:, in_order] for error in errors)
    return costs, (plain, one @ across, down.T @ both @ across)


def test_each_weight_makes_up_for_those_before_it_on_both_sides():
    costs, left = errors_of(EVEN_LEVELS, 8, 330)
    assert np.abs(left).max() < 0.501
    assert costs[2] < 0.6 * costs[1] < 0.3 * costs[0]


def test_each_path_of_a_trellis_carries_its_own_feedback():
    costs, (plain, *fed_back) = errors_of(TRELLIS, 4.5, 330)
    for left in fed_back:
        assert np.mean(left**2) < 1.1 * np.mean(plain**2)
    assert costs[2] < 0.6 * costs[1] < 0.3 * costs[0]


def test_rounding_in_bands_is_rounding_the_whole(monkeypatch):
    random = np.random.default_rng(0)
    weight, bits = random.standard_normal((50, 192), "f"), random.integers(3, 7, 50)
    factors, first_mean = [column_factor(correlated(random, 192))], random.standard_normal(192, "f")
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
