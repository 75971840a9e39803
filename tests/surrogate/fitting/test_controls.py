"""No saved mesh is worse on the validation text than skipping, or than the mean update."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hdcc.compiler import compile_mesh, read_mesh
from hdcc.runtime import load
from hdcc.surrogate import attach
from hdcc.surrogate.fitting import (
    Recipe,
    Source,
    Store,
    Training,
    fit,
    refine,
    replacement,
    split_text,
)
from hdcc.surrogate.fitting.judging import validate
from hdcc.tools.cli.app import build
from typer.testing import CliRunner


def spoilt(mesh):
    return replace(mesh, weights=mesh.weights | {"D": -3 * mesh.weights["D"]})


def kl_of(fitted, store, split):
    """Of the saved mesh as `hdcc compile` makes it, measured apart from the fit."""
    row = [replacement(store.host, load(compile_mesh(fitted.mesh).data))]
    return validate(store.host, split, {"saved": row})["saved"]["kl"]


def test_a_mesh_that_wins_is_kept(default_fit):
    report = default_fit().report
    assert report["control_kept"] is None and report["chosen"] == report["best_fit"]
    kl = report["candidates"][report["chosen"]]["validation"]["kl"]
    assert kl < min(report["mean"]["kl"], report["skip"]["kl"])


def test_the_bias_form_is_not_said_to_lose_to_itself(bench):
    report = fit(*bench(), (2, 3), Recipe(["bias"])).report
    assert report["mean"]["kl"] < report["skip"]["kl"]
    assert (report["chosen"], report["control_kept"]) == ("bias", None)


def test_the_mean_update_is_kept_where_it_wins(bench, host_name):
    store, split = bench(host_name)
    start = spoilt(fit(store, split, (2, 3), Recipe(["linear"], [8])).mesh)
    fitted = refine(store, split, start, Training(steps=1))
    report = fitted.report
    assert report["chosen"] == report["control_kept"] == "mean" and report["best_fit"] == "linear"
    assert kl_of(fitted, store, split) == report["mean"]["kl"] < report["skip"]["kl"]
    assert report["mean"]["kl"] < report["candidates"]["linear"]["validation"]["kl"]


@pytest.mark.parametrize("features", ["gated", "normalised", "linear", "causal", "bias"])
def test_a_block_that_adds_nothing_is_skipped(tiny_host, tiny_text, tmp_path, features):
    host = tiny_host("llama", dtype="bfloat16", fast=True)
    block = host.blocks[2]
    block.self_attn.o_proj.weight.zero_(), block.mlp.down_proj.weight.zero_()
    store = Store(host, tmp_path)
    split = split_text(store, Source.read(tiny_text), 16, 16, validation=2)
    fitted = fit(store, split, (2, 2), Recipe([features], budget=20_000, endpoint_steps=4, steps=1))
    assert fitted.report["control_kept"] == "skip" and kl_of(fitted, store, split) == 0
    x = fitted.mesh.samples
    assert np.array_equal(load(fitted.compiled.data)(x), x)


def test_the_command_says_which_control_it_saved(default_fit, tiny_folder, tiny_host, tmp_path):
    spoilt(default_fit().mesh).save(tmp_path / "poor.npz")
    words = ["fit", tiny_folder(), "--host", "transformers", "--from", tmp_path / "poor.npz"]
    words += ["--steps", 1, "--passages", 16, "--tokens", 16, "-o", tmp_path / "m.npz"]

    def run(*options):
        arguments = list(map(str, [*words, *options]))
        return CliRunner().invoke(build(), arguments, catch_exceptions=False).stdout

    assert "So the saved mesh only adds their mean update." in " ".join(run().split())
    assert json.loads(run("--overwrite", "--json"))["control_kept"] == "mean"
    assert read_mesh(tmp_path / "m.npz").features == "bias"
    model = attach(tiny_host().model, compile_mesh(tmp_path / "m.npz"))
    assert model(torch.tensor([[1, 40, 50]])).logits.isfinite().all()
