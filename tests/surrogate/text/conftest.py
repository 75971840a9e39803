import numpy as np
import pytest


@pytest.fixture(scope="session")
def prose():
    """`prose(sentences, seed=0)`: text in which no sentence repeats."""

    def make(sentences, seed=0):
        numbers = np.random.default_rng(seed).integers(10**9, size=sentences)
        return " ".join(f"The count came to {number}." for number in numbers)

    return make


@pytest.fixture
def written(tmp_path):
    """`written(name, text or bytes)`: the path of a new file."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
