"""Models and texts at the edges give the right mesh, or one message that names the cause."""

import numpy as np
import pytest
import torch
from hdcc.runtime import HdccError, load
from hdcc.surrogate.fitting import Recipe, Source, Store, diagnose, fit, scan, split_text
from hdcc.surrogate.text.corpus import Article

RECIPE = Recipe(budget=20_000, endpoint_steps=4, steps=2)


@pytest.fixture
def studied(tiny_text, tmp_path):
    """Scans, fits and diagnoses blocks 2-3. Returns the fit, and its validation KL."""

    def study(host, source=None, tokens=16, passages=16):
        store = Store(host, tmp_path)
        split = split_text(store, source or Source.read(tiny_text), passages, tokens, validation=2)
        assert all(np.isfinite(window["kl"]) for window in scan(store, split, 5).report["windows"])
        fitted = fit(store, split, (2, 3), RECIPE)
        assert fitted.report["candidates"][fitted.report["chosen"]]["compile_error"] is None
        assert np.isfinite(diagnose(store, split, fitted.mesh, ranks=[2])["mesh"]["kl"])
        return fitted, fitted.report["candidates"][fitted.report["chosen"]]["validation"]["kl"]

    return study


def zeroed(host, *names):
    with torch.no_grad():
        for name, weight in host.model.named_parameters():
            if any(part in name for part in names):
                weight.zero_()
    return host


def test_blocks_that_do_nothing_get_a_mesh_that_does_nothing(tiny_host, studied):
    fitted, kl = studied(zeroed(tiny_host("qwen2"), "layers.2.", "layers.3."))
    x = fitted.mesh.samples
    assert kl == 0 and np.array_equal(load(fitted.compiled.data)(x), x)


@pytest.mark.parametrize("part", ["lm_head", "embed_tokens", ""])
def test_a_model_that_ignores_its_text_is_matched(tiny_host, studied, part):
    assert abs(studied(zeroed(tiny_host("qwen2"), part))[1]) < 1e-5


@pytest.mark.parametrize("text", [None, "given"])
@pytest.mark.parametrize("part", ["layers.1.mlp.up_proj", "layers.5.mlp.up_proj", "lm_head"])
def test_damaged_weights_are_named(tiny_host, tiny_text, studied, part, text):
    host = tiny_host("qwen2")
    host.model.get_parameter(f"{'' if part == 'lm_head' else 'model.'}{part}.weight")[0] = np.nan
    source = Source(Source.read(tiny_text).articles, blend=0, keep_text=True) if text else Source()
    with pytest.raises(HdccError, match=r"not finite.*weights are damaged"):
        studied(host, source)


def test_one_letter_repeated_is_fitted(tiny_host, studied):
    source = Source([Article("", "a" * (40 + n)) for n in range(12)], blend=0, keep_text=True)
    fitted, kl = studied(tiny_host("qwen2"), source)
    assert kl < 0.01 * fitted.report["skip"]["kl"]


@pytest.mark.parametrize(("tokens", "passages"), [(2, 1), (2, 64), (256, 1)])
def test_the_shortest_and_longest_passages_are_fitted(tiny_host, studied, tokens, passages):
    assert np.isfinite(studied(tiny_host("gpt2"), Source(), tokens, passages)[1])


def test_float16_trains_as_float32_does(tiny_host, host_name, studied):
    narrow, wide = (
        studied(tiny_host("llama", host_name, dtype=dtype, fast=True), passages=48)[1]
        for dtype in ("float16", "float32")
    )
    assert narrow == pytest.approx(wide, rel=0.15)
