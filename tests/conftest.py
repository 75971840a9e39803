import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hdcc.compiler import compile_mesh, compile_model

# transformers would take any GPU. Name one in this variable to run the tests on it.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test reads or fills the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HDCC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data():
    """Real meshes for blocks 14-15 of SmolLM2-135M, with their inputs and expected outputs."""
    return Path(__file__).parent / "data"


@pytest.fixture(scope="session")
def real_inputs(data):
    x = np.load(data / "inputs.npy")
    x.flags.writeable = False
    return x


@pytest.fixture(scope="session")
def causal(data, real_inputs):
    """The bytes of the causal mesh, calibrated on the first passage."""
    return compile_mesh(data / "causal.npz", real_inputs[0]).data


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """The folder of a random Llama of three blocks, with a tokenizer and a chat template."""
    from .checkpoints import byte_tokenizer, saved, tiny_model

    return saved(tiny_model(depth=3), tmp_path_factory.mktemp("tiny") / "llama", byte_tokenizer())


@pytest.fixture(scope="session")
def compiled_model(tiny_checkpoint):
    """The path of that model compiled, with a mesh for its middle block."""
    from .checkpoints import tiny_mesh

    path = tiny_checkpoint.with_name("llama.hdc")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)
        compile_model(tiny_checkpoint, [tiny_mesh((1, 1))]).save(path)
    return path


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock of the Hub, whose repository `team/tiny` is a checkpoint."""
    from .checkpoints import byte_tokenizer, saved, tiny_model
    from .mock_hub import mock_hub

    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.main = saved(tiny_model(), hub.models / "tiny/main", byte_tokenizer())
        yield hub


@pytest.fixture(scope="session")
def python():
    """Runs code in a new interpreter, which must succeed, and returns what it printed."""

    def run(code, *arguments, **options):
        command = [sys.executable, "-c", code, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
