"""Compiled meshes stay close to their floating ones, on inputs that they have not seen."""

from dataclasses import replace

import numpy as np
import pytest
from hdcc.compiler import FloatProgram, Mesh, compile_mesh, read_mesh
from hdcc.compiler.mesh.features import FORMS
from hdcc.runtime import HdccError, load
from hdcc.runtime.format.ir import Opcode
from hdcc.runtime.verify.differences import Verifier
from hdcc.tools.benchmarks.shapes import gaussian_inputs, random_mesh, widened

MESHES = ["bias", "linear", "causal", "multiscale", "causal-two-stage"]


def drift(compiled, x, expected):
    error, update = load(compiled.data)(x) - expected, expected.astype(np.float64) - x
    return max(
        np.linalg.norm(error[..., first:, :]) / np.linalg.norm(update[..., first:, :])
        for first in (0, 1)
    )


def widths(compiled, code):
    return {
        op.parameters["bits"] for op in load(compiled.data).artifact.operations if op.code is code
    }


@pytest.mark.parametrize("name", MESHES)
def test_real_meshes(data, real_inputs, name):
    path, expected = data / f"{name}.npz", np.load(data / "expected.npz")[name]
    np.testing.assert_allclose(FloatProgram(read_mesh(path))(real_inputs), expected, 3e-7, 1e-5)
    wide = compile_mesh(path)
    assert drift(wide, real_inputs, expected) <= 0.01
    assert widths(wide, Opcode.NARROW) <= {16}
    calibrated = compile_mesh(path, real_inputs[0])
    assert drift(calibrated, real_inputs[1], expected[1]) <= 0.05
    assert name == "bias" or calibrated.report["share_with_8_bit_operands"] > 0.9


@pytest.mark.parametrize("seed", range(24))
def test_random_meshes_of_any_size_agree_and_hold(seed):
    rng = np.random.default_rng(seed)
    features = [name for name in FORMS if name != "bias"][seed % (len(FORMS) - 1)]
    form, (width, *ranks) = FORMS[features], rng.integers([20, 9, 9, 9], [300, 90, 90, 90]).tolist()
    anchors = dict.fromkeys(form.required, (ranks[1], 0)) | {"E": (ranks[0], width)}
    weights = {
        key: rng.standard_normal(shape) / (np.sqrt(shape[1]) if shape[1:] else 10)
        for key, shape in form.shapes(anchors).items()
    }
    mesh = Mesh(features, weights, 2.0 ** rng.integers(-20, 20))
    x = gaussian_inputs(3, 40, width, seed) * np.float32(mesh.scale)
    for inputs, limit in ((None, 0.01), (x[:2], 0.05)):
        compiled = compile_mesh(mesh, inputs)
        assert drift(compiled, x[2], FloatProgram(mesh)(x[2])) <= limit
        assert Verifier(compiled.data).check(x[2]) is None


def test_updates_thousands_of_times_the_scale(data, real_inputs):
    mesh = read_mesh(data / "causal.npz")
    mesh = replace(mesh, weights=mesh.weights | {"D": mesh.weights["D"] * 20_000})
    expected = FloatProgram(mesh)(real_inputs[1])
    assert np.abs(expected - real_inputs[1]).max() > 5000 * mesh.scale
    assert drift(compile_mesh(mesh), real_inputs[1], expected) <= 0.01
    assert drift(compile_mesh(mesh, real_inputs[0]), real_inputs[1], expected) <= 0.05


def test_a_huge_token_that_calibration_never_saw(data, real_inputs):
    mesh, x = read_mesh(data / "causal.npz"), np.roll(real_inputs[1], 20, axis=0)
    assert drift(compile_mesh(mesh, real_inputs[0, 1:]), x, FloatProgram(mesh)(x)) <= 0.05


def test_the_reference_shapes_fit_their_sizes(real_inputs):
    x = widened(real_inputs, 5120)
    meshes = [random_mesh(5120, "causal", rank) for rank in (64, 128)]
    assert sum(len(compile_mesh(mesh, x).data) for mesh in meshes) <= 2_250_000
    small = [compile_mesh(mesh, x, weight_bits=6, max_drift=0.1) for mesh in meshes]
    assert sum(len(compiled.data) for compiled in small) <= 1_750_000


def test_rank_1024_round_trips(tmp_path):
    mesh, x = random_mesh(5120, "linear", 1024), gaussian_inputs(2, 16, 5120)
    compiled = compile_mesh(mesh, x)
    compiled.save(tmp_path / "large.hdc")
    assert load(tmp_path / "large.hdc").data == compiled.data
    assert drift(compiled, x[1], FloatProgram(mesh)(x[1])) <= 0.05


def test_a_tighter_limit_buys_more_bits_and_the_report_is_what_happens(data, real_inputs):
    expected, sizes = np.load(data / "expected.npz")["causal"], []
    for limit in (0.05, 0.015, 0.002):
        compiled = compile_mesh(data / "causal.npz", real_inputs, max_drift=limit)
        measured = drift(compiled, real_inputs[1], expected[1])
        assert compiled.report["probes"]["drift"] == pytest.approx(measured, rel=0.01)
        assert measured <= limit
        sizes.append(len(compiled.data))
    assert sizes == sorted(set(sizes))


def test_forced_widths_hold_everywhere_or_are_an_error(data, real_inputs):
    path = data / "causal.npz"
    forced = compile_mesh(path, real_inputs, weight_bits=6, operand_bits=8, max_drift=0.12)
    assert (widths(forced, Opcode.PROJECT), widths(forced, Opcode.NARROW)) == ({6}, {8})
    with pytest.raises(HdccError, match=r"least drift with the forced widths is 0\.\d+.*0\.05"):
        compile_mesh(path, real_inputs, weight_bits=3)


def test_degenerate_meshes_and_inputs_compile(data, real_inputs):
    mesh = read_mesh(data / "linear.npz")
    nothing = replace(mesh, weights={key: 0 * weight for key, weight in mesh.weights.items()})
    assert np.array_equal(load(compile_mesh(nothing, real_inputs).data)(real_inputs), real_inputs)
    expected = FloatProgram(mesh)(real_inputs[1])
    for few in (real_inputs[0, :3], np.zeros((64, 576)), np.tile(real_inputs[0, 5], (64, 1))):
        assert drift(compile_mesh(mesh, few), real_inputs[1], expected) <= 0.05
