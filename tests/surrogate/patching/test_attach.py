"""An attached model computes the right function, and a wrong request changes nothing."""

import copy
import gc
import weakref

import numpy as np
import pytest
from hdcc.compiler import FloatProgram, compile_mesh
from hdcc.compiler.mesh.definition import Mesh
from hdcc.runtime import Chain
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach
from hdcc.surrogate.hosts import find_stack
from hdcc.surrogate.patching import attached, fingerprint, patched


def test_logits_are_those_of_calling_the_meshes_by_hand(tiny, family, host_name, program, tokens):
    driver, programs = tiny(family, host_name), [program(0, 0), program(2, 4)]
    native, expected = driver.logits(tokens), driver.reference(tokens, programs)
    attach(driver.model, *programs)
    assert np.array_equal(driver.logits(tokens), expected)
    assert np.abs(expected - native).max() > 0.1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_keeps_its_type_and_trims(tiny, host_name, dtype, program, tokens):
    if host_name == "mlx":
        import mlx.core as mx

        driver = tiny(host=host_name)
        driver.model.set_dtype(getattr(mx, dtype))
    else:
        driver = tiny(dtype=dtype)
    expected = driver.reference(tokens, [program()])
    attach(driver.model, program())
    assert np.array_equal(driver.logits(tokens), expected)
    cache = driver.cache()
    before = driver.chunked(tokens, [10, 3], cache)
    driver.trim(cache, 3)
    assert np.array_equal(driver.logits(tokens[:, 10:], cache), before[:, 10:])


def test_a_mesh_may_be_a_path_floating_or_without_blocks(tiny, tiny_mesh, tokens, tmp_path):
    driver, mesh = tiny(), tiny_mesh(None)
    compile_mesh(mesh).save(tmp_path / "mesh.hdc")
    mesh.save(tmp_path / "mesh.npz")
    expected = driver.reference(tokens, [FloatProgram(tiny_mesh((1, 3)))])
    results = {}
    for name, engine in [("mesh.npz", "fast"), ("mesh.hdc", "fast"), ("mesh.hdc", "literal")]:
        with patched(driver.model, tmp_path / name, blocks=(1, 3), engine=engine):
            results[name, engine] = driver.chunked(tokens, [13])
    assert np.array_equal(results["mesh.npz", "fast"], expected)
    assert np.array_equal(results["mesh.hdc", "fast"], results["mesh.hdc", "literal"])
    np.testing.assert_allclose(results["mesh.hdc", "fast"], expected, atol=0.02)


def test_adjacent_meshes_are_one_chain_up_to_every_block(tiny, host_name, program, tokens):
    driver, programs = tiny(host=host_name, family="qwen3"), [program(0, 1), program(2, 5)]
    chain = Chain(programs)

    def whole(x):
        return chain(x)

    whole.blocks = (0, 5)
    expected = driver.reference(tokens, [whole])
    assert not np.array_equal(expected, driver.reference(tokens, programs))
    attach(driver.model, programs[1])
    attach(driver.model, programs[0])
    assert np.array_equal(driver.logits(tokens), expected)
    assert not [name for name in driver.weights() if ".layers." in name]


def test_the_removed_weights_are_freed(tiny, host_name, program):
    driver = tiny(host=host_name)
    weights = {name: weakref.ref(weight) for name, weight in driver.weights().items()}
    attach(driver.model, program(2, 3))
    gc.collect()
    freed = {name for name, weight in weights.items() if weight() is None}
    assert freed == {name for name in weights if ".2." in name or ".3." in name} != set()


def test_patched_puts_the_blocks_back_after_an_error(tiny, host_name, program, tokens, close):
    driver = tiny("gemma3", host_name)
    native, attributes = driver.chunked(tokens, [9, 4]), set(vars(driver.model))
    kinds = list(map(type, find_stack(driver.model).blocks))

    def identity(x):
        return x

    identity.blocks = (0, 2)
    expected = driver.reference(tokens, [identity, program(4, 4)])
    with pytest.raises(KeyError), patched(driver.model, program(4, 4), skip=[(0, 2)]):
        close(driver.chunked(tokens, [9, 1, 3]), expected)
        raise KeyError
    assert np.array_equal(driver.chunked(tokens, [9, 4]), native)
    assert set(vars(driver.model)) == attributes
    assert list(map(type, find_stack(driver.model).blocks)) == kinds


def test_a_copy_of_the_model_is_patched_too(tiny, host_name, program, tokens):
    driver = tiny(host=host_name)
    attach(driver.model, program())
    expected = driver.chunked(tokens, [9, 4])
    driver.model = copy.deepcopy(driver.model)
    assert np.array_equal(driver.chunked(tokens, [9, 4]), expected)


def test_wrong_requests_are_refused_by_name_and_change_nothing(
    tiny, host_name, tiny_mesh, program, tokens
):
    driver = tiny(host=host_name)
    attach(driver.model, program(4, 4))
    before = driver.logits(tokens)
    weights = tiny_mesh().weights
    halves = {"E": weights["E"][:, :32], "D": weights["D"][:32], "b": weights["b"][:32]}
    narrow = Mesh("causal", weights | halves, 1.0, blocks=(2, 3))
    stranger = {"fingerprint": fingerprint(tiny("gpt2", host_name).model)}
    requests = {
        "has width 32, and the model has width 64": ([narrow], {}),
        "blocks 1-2 and blocks 2-3 overlap": ([program(2, 3), program(1, 2)], {}),
        "blocks 3-5 and blocks 4-4 overlap": ([program(3, 5)], {}),
        "no blocks 5-6: the model has blocks 0-5": ([tiny_mesh((5, 6))], {}),
        "does not record its blocks": ([tiny_mesh(None)], {}),
        "expected a mesh": ([3], {}),
        "fitted to a/b, and this model is c/d": ([tiny_mesh(model="a/b")], {"name": "c/d"}),
        "different embeddings": ([compile_mesh(tiny_mesh(provenance=stranger))], {}),
    }
    for message, (meshes, options) in requests.items():
        with pytest.raises(HdccError, match=message):
            attach(driver.model, program(0, 0), *meshes, **options)
    with pytest.raises(HdccError, match="fitted to blocks 2-3, not to blocks 1-2"):
        attach(driver.model, program(2, 3), blocks=(1, 2))
    assert [window[:2] for window in attached(driver.model)] == [(4, 4)]
    assert np.array_equal(driver.logits(tokens), before)


def test_a_model_is_known_by_name_or_by_its_embeddings(tiny, tiny_mesh):
    model = tiny().model
    with pytest.raises(HdccError, match=r"fitted to lab/other, and this model is .*tiny-llama"):
        attach(model, tiny_mesh(model="lab/other"))
    attach(model, tiny_mesh((0, 0), model="lab/Tiny-Llama"))
    attach(model, tiny_mesh((1, 1), model="lab/other"), name="lab/other")
    known = {"fingerprint": fingerprint(tiny().model)}
    attach(model, tiny_mesh((2, 2), model="lab/other", provenance=known))
    assert len(attached(model)) == 3


def test_a_gradient_through_a_mesh_is_refused_and_one_after_it_is_not(
    tiny, host_name, program, tokens
):
    model = attach(tiny("qwen3", host_name).model, program())
    if host_name == "mlx":
        import mlx.core as mx
        import mlx.nn as nn

        def head_gradient():
            gradients = nn.value_and_grad(model, lambda: model(mx.array(tokens)).sum())()[1]
            return np.array(gradients["lm_head"]["weight"])

        freeze = model.model.freeze
    else:
        import torch

        def head_gradient():
            model(torch.tensor(tokens)).logits.sum().backward()
            return model.lm_head.weight.grad.numpy()

        def freeze():
            model.model.requires_grad_(False)

    with pytest.raises(
        HdccError, match="no gradient passes through the compiled mesh at blocks 2-3"
    ):
        head_gradient()
    freeze()
    assert np.abs(head_gradient()).max() > 0
