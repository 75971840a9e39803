"""The trellis code: what the search finds is what a file holds, and it beats even levels."""

import numpy as np
import pytest
from hdcc.compiler.model.lowering import projections
from hdcc.compiler.quantise.codebook import EVEN_LEVELS, TRELLIS
from hdcc.compiler.quantise.gptq import column_factor, quantise_matrix
from hdcc.compiler.quantise.hessian import column_parts
from hdcc.runtime.format.trellis import integers_of, stored_bits
from hdcc.tools.benchmarks import trellis_codes


def lost(weight, bits, codebook):
    matrix = quantise_matrix(weight, np.full(len(weight), bits), codebook)
    return np.mean((matrix.weights - weight) ** 2) / np.mean(weight**2)


@pytest.mark.parametrize("width", [64, 576, 3200])
def test_the_stored_strands_decode_to_the_integers_that_were_chosen(width):
    random, bits = np.random.default_rng(width), np.array([*TRELLIS.codes, 7, 8] * 2)
    weight = random.standard_normal((len(bits), width), "f")
    sizes = [part.stop - part.start for part in column_parts(width)]
    factors = [column_factor(np.eye(size) + 0.01) for size in sizes]
    matrix = quantise_matrix(weight, bits, TRELLIS, factors, np.eye(len(bits), dtype="f") + 0.1)
    for rows, op in projections(matrix):
        assert np.array_equal(integers_of(op, width), matrix.integers[rows])
        assert set(bits[rows]) == {stored_bits(op)}
        assert op.payload - len(rows) * (2 + stored_bits(op) * width / 8) in (0, 64)


@pytest.mark.parametrize("bits", TRELLIS.codes)
def test_each_code_is_near_the_ideal(bits):
    weight = np.random.default_rng(0).standard_normal((64, 1024), "f")
    assert 1 < lost(weight, bits, TRELLIS) * 4**bits < 1.75
    if bits % 1 == 0:
        assert lost(weight, bits, TRELLIS) < 0.6 * lost(weight, bits, EVEN_LEVELS)


@pytest.mark.parametrize("bits", [3, 6])
def test_rows_that_are_far_from_normal_lose_no_more_than_with_even_levels(bits):
    random = np.random.default_rng(0)
    for weight in random.laplace(size=(32, 512)), random.standard_t(3, (32, 512)):
        weight = weight.astype("f")
        assert lost(weight, bits, TRELLIS) < lost(weight, bits, EVEN_LEVELS)


def test_a_row_of_zeros_stays_as_good_as_zero():
    matrix = quantise_matrix(np.zeros((2, 64), "f"), np.array([2, 5.5]), TRELLIS)
    assert np.abs(matrix.weights).max() < 1e-24


def test_training_improves_a_code(monkeypatch):
    monkeypatch.setattr(trellis_codes, "STEPS_A_ROUND", 20)
    levels = trellis_codes.start(8, random := np.random.default_rng(0))
    first, second = (trellis_codes.improve(levels, 8, 1, random) for _ in range(2))
    assert second < first < 2 / 4**4
