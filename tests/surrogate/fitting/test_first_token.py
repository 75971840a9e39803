from dataclasses import replace

import numpy as np
import pytest
from hdcc.compiler import FloatProgram, read_mesh
from hdcc.runtime import HdccError, load
from hdcc.surrogate.fitting import Recipe, Source, Store, Training, fit, refine, split_text


def first_errors(host, program, tokens, window):
    """The program's error after each one-token prompt, and the spread of the true updates."""
    x, y = map(host.numpy, host.trajectory(tokens[:, None], [window[0], window[1] + 1]).values())
    return np.linalg.norm(program(x) - y, axis=(1, 2)), np.linalg.norm((y - x).std(0))


def test_a_huge_first_token_is_taken_away_whatever_its_size(tiny_host, tiny_text, tmp_path):
    host = tiny_host("qwen2")

    def grow(block, inputs, states):
        states[:, 0, 7] = 3000 + 300 * states[:, 0, 3]

    def shrink(block, inputs, states):
        states[:, 0, 7] = 0

    host.blocks[1].register_forward_hook(grow)
    host.blocks[5].register_forward_hook(shrink)
    store = Store(host, tmp_path)
    split = split_text(store, Source.read(tiny_text), 64, 16, validation=8)
    fitted = fit(store, split, (4, 5), Recipe(budget=40_000, endpoint_steps=4, steps=2))
    tokens = np.arange(ord("a"), ord("z"))
    errors, spread = first_errors(host, load(fitted.compiled.data), tokens, (4, 5))
    assert spread > 100 and errors.max() < 0.05 * spread


def test_a_bos_gets_its_own_update_exactly(bench, default_fit):
    fitted = default_fit()
    (error,), _ = first_errors(bench()[0].host, FloatProgram(fitted.mesh), np.array([1]), (2, 3))
    other, spread = first_errors(
        bench()[0].host, FloatProgram(fitted.mesh), np.arange(65, 90), (2, 3)
    )
    assert error < 0.05 * spread and error < 0.05 * other.min()


def test_training_leaves_the_path_alone_and_later_tokens_never_use_it(bench, default_fit):
    mesh = default_fit().mesh
    trained = refine(*bench(), mesh, Training(steps=2)).mesh
    assert all(np.array_equal(trained.weights[key], mesh.weights[key]) for key in "PQ")
    without = replace(mesh, weights={k: w for k, w in mesh.weights.items() if k not in "PQ"})
    y, other = (FloatProgram(each)(mesh.samples) for each in (mesh, without))
    assert np.array_equal(y[:, 1:], other[:, 1:]) and not np.array_equal(y[:, 0], other[:, 0])


def test_half_a_path_is_refused_by_name(default_fit, tmp_path):
    default_fit().mesh.save(tmp_path / "mesh.npz")
    with pytest.raises(HdccError, match="Q is missing"):
        read_mesh(tmp_path / "mesh.npz", ignore=["Q"])
    assert "P" not in read_mesh(tmp_path / "mesh.npz", ignore=["P", "Q"]).weights
