"""The compiler's own products and factors, against NumPy's in float64."""

import ml_dtypes
import numpy as np
import pytest
from hdcc.compiler.graph import calibrating, products
from hdcc.compiler.graph.block_arrays import BlockArrays
from hdcc.compiler.graph.block_ops import SILU
from hdcc.compiler.graph.calibrating import CalibratingArrays, Pending
from hdcc.compiler.quantise.cholesky import cholesky, inverse


def whole_numbers(*shape):
    """Their products are exact in bfloat16 and float32 alike, in any order of summing."""
    return np.random.default_rng(shape).integers(-50, 50, shape).astype(np.float32)


@pytest.mark.parametrize("rough", [False, True])
@pytest.mark.parametrize("threads", ["1", "3"])
def test_a_product_of_any_shape_and_layout_is_right(rough, threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setattr(products, "PACKED_TERMS", 1)
    left, right = whole_numbers(403, 803), whole_numbers(803, 417)
    wanted = left[:, 2:] @ right[2:]
    for a, b in (left, right), (np.asfortranarray(left), np.asfortranarray(right)):
        assert np.array_equal(products.product(a[:, 2:], b[2:], rough), wanted)
    assert np.array_equal(products.gram(left, rough), left.T @ left)


def test_only_a_rough_product_rounds_its_factors_and_to_the_nearest():
    left, one = np.random.default_rng(0).standard_normal((512, 512), "f"), np.eye(512, dtype="f")
    assert np.array_equal(products.product(left, one), left)
    nearest = left.astype(ml_dtypes.bfloat16).astype("f") if products.has_kernels() else left
    ties = left.view(np.uint32) & 0xFFFF == 0x8000
    assert np.array_equal(products.product(left, one, rough=True)[~ties], nearest[~ties])


@pytest.mark.parametrize(("side", "scale"), [(1, 1), (100, 1e-20), (900, 1e20)])
def test_the_factor_and_the_inverse_are_near_those_in_float64(side, scale):
    rows = np.random.default_rng(side).standard_normal((side // 3 + 1, side)) + 2
    hessian = rows.T @ rows
    hessian = (hessian + 0.03 * hessian.diagonal().mean() * np.eye(side)) * scale
    for ours, numpys in (cholesky, np.linalg.cholesky), (inverse, np.linalg.inv):
        wanted = numpys(hessian)
        assert np.linalg.norm(ours(hessian.astype("f")) - wanted) < 2e-3 * np.linalg.norm(wanted)


def test_an_mlp_made_a_few_passages_at_a_time_equals_one_made_whole(monkeypatch):
    monkeypatch.setattr(calibrating, "VALUES_AT_ONCE", 2 * 7 * 6)
    x, weight, (bias, first) = whole_numbers(5, 7, 4), whole_numbers(12, 4), whole_numbers(2, 12)
    whole = BlockArrays().affine("up", x, weight, bias)
    whole[:, 0] += first
    ops, pending = CalibratingArrays(), Pending(x, weight, bias, first)
    found = ops.activate(ops.channels(pending, 0, 6), SILU, ops.channels(pending, 6, 12))
    assert np.array_equal(found, BlockArrays().activate(whole[..., :6], SILU, whole[..., 6:]))
