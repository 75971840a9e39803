import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hdcc.runtime import HdccError
from hdcc.surrogate.fitting import Source, Store, split_text
from hdcc.surrogate.fitting.mix import Mix
from hdcc.surrogate.text.reading import read_articles


def test_activations_are_reused_and_a_damaged_file_is_captured_again(bench, tmp_path, host_name):
    host = bench(host_name)[0].host
    passages = Mix.dealt([np.random.default_rng(0).integers(4, 128, (96, 32))])
    Store(host, tmp_path).capture(passages, (1, 2))
    damaged = next(tmp_path.glob("*-3.states"))
    damaged.write_bytes(b"\1" + damaged.read_bytes()[1:-1] + b"\1")
    store = Store(host, tmp_path)
    store.capture(passages, (1, 2))
    assert (store.captured, store.reused) == (1, 5)
    x, y = store.capture(passages, (3, 5)).read([70, 3])
    native = host.trajectory(passages.rows([70, 3]), [3, 6])
    assert np.allclose(x, host.numpy(native[3]), atol=1e-5)
    assert np.allclose(y, host.numpy(native[6]), atol=1e-5)


def test_a_model_with_other_weights_under_the_same_name_shares_nothing(bench, tiny_host, tmp_path):
    host, passages = tiny_host(), bench()[1].validation
    Store(host, tmp_path).capture(passages, (1, 2))
    with torch.no_grad():
        host.blocks[1].mlp.down_proj.weight *= 1.01
    store = Store(host, tmp_path)
    store.capture(passages, (1, 2))
    assert store.reused == 0


def test_finishing_removes_what_any_store_made_and_nothing_else(bench, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    Store(bench()[0].host, tmp_path).capture(bench()[1].validation, (1, 2))
    Store(bench()[0].host, tmp_path).finish(keep_activations=False)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_no_article_that_a_mesh_trained_on_validates_it(bench, default_fit, tiny_text):
    (store, split), mesh = bench(), default_fit().mesh
    assert set(split.train.articles).isdisjoint(split.validation.articles)
    other = split_text(store, Source.read(tiny_text), 96, 32, seed=5, mesh=mesh)
    assert set(other.validation.articles).isdisjoint(split.train.articles + other.train.articles)
    trained = [a for a in read_articles(tiny_text) if a.sha256 in split.train.articles]
    with pytest.raises(HdccError, match="none to validate"):
        split_text(store, Source(trained), 96, 32, mesh=mesh)


def test_a_run_that_ends_removes_nothing_of_one_that_goes_on(bench, tmp_path):
    host, passages = bench()[0].host, bench()[1].validation
    early, late = Store(host, tmp_path / "work"), Store(host, tmp_path / "work")
    before, text = early.capture(passages, (1, 2)).read([0]), late.capture(passages, (1, 2))
    early.finish(keep_activations=False)
    assert np.array_equal(text.read([0]), before)
    late.finish(keep_activations=False)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_named_with_true_sizes(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4096))
    with pytest.raises(HdccError, match=r"disk is too full.*needs 131\.1 kB.*has 4\.1 kB free"):
        Store(bench()[0].host, tmp_path).capture(bench()[1].validation, (1, 2))
