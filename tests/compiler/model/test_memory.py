"""A compile's memory does not grow with the number of blocks, but for the engine's weights."""

import tracemalloc
import weakref

import numpy as np
import pytest
from hdcc.compiler import compile_model
from hdcc.compiler.model import pipeline
from hdcc.runtime import HdccError, load
from hdcc.runtime.fast.model import FastModel
from hdcc.tools.benchmarks.random_checkpoint import Shape, write_checkpoint


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "PASSAGE_TOKENS", 12)
    return lambda n: write_checkpoint(Shape(192, 512, n, 3, 1, 64), tmp_path / str(n), None)


def test_python_holds_no_more_for_more_blocks_and_one_engine_at_a_time(checkpoint, monkeypatch):
    engines, load_engine = weakref.WeakSet(), FastModel.__init__

    def load_alone(engine, *given):
        assert not engines
        engines.add(engine)
        load_engine(engine, *given)

    def peak_and_size(folder):
        tracemalloc.start()
        try:
            size = compile_model(folder, weight_bits=16).size
            return np.array([tracemalloc.get_traced_memory()[1], size])
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(FastModel, "__init__", load_alone)
    monkeypatch.setattr("hdcc.runtime.literal.model.KEPT_BYTES", 0)
    compile_model(checkpoint(1))  # what is imported or compiled once is not counted
    more_memory, more_file = peak_and_size(checkpoint(10)) - peak_and_size(checkpoint(2))
    assert more_memory < more_file / 4


def test_the_scratch_folder_is_left_empty_and_the_result_outlives_it(checkpoint, tmp_path):
    folder, scratch = checkpoint(1), tmp_path / "scratch"
    scratch.mkdir()
    with pytest.raises(HdccError, match="raise --max-kl"):
        compile_model(folder, weight_bits=2, max_kl=1e-9, scratch=scratch)
    compiled = compile_model(folder, scratch=scratch)
    scratch.rmdir()
    compiled.save(tmp_path / "model.hdc")
    assert load(tmp_path / "model.hdc").digest == compiled.report["sha256"]
    assert (tmp_path / "model.hdc").read_bytes() == compiled.data
