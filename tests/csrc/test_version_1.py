"""Files that version 0.1.0 wrote, which every later release must read. Never rewrite them."""

import numpy as np
import pytest
from hdcc.compiler import compile_mesh, read_mesh
from hdcc.runtime import load
from hdcc.runtime.program import ENGINES
from hdcc.runtime.verify.differences import known_answer

from .toolchains import HERE

STORED = HERE / "version-1"
X, Y = np.load(STORED / "inputs.npy"), np.load(STORED / "outputs.npy")


@pytest.fixture(params=ENGINES)
def program(request):
    return load(STORED / "mesh.hdc", request.param)


def test_the_artifact_gives_the_same_bits(program):
    assert (program.width, program.model, program.blocks) == (24, "example/model", (2, 3))
    assert program(X).tobytes() == Y.tobytes()
    assert known_answer(program) == program.provenance["known_answer"]


def test_the_saved_stream_carries_on(program):
    saved, fresh = (STORED / "stream.bin").read_bytes(), program.stream()
    assert program.stream(saved)(X[10:]).tobytes() == Y[10:].tobytes()
    fresh(X[:10])
    assert fresh.save() == saved


def test_the_mesh_is_the_same_function():
    mesh, record = read_mesh(STORED / "mesh.npz"), load(STORED / "mesh.hdc").provenance
    assert mesh.record(mesh.digest()) == record["mesh"]
    y = load(compile_mesh(mesh, weight_bits=16, operand_bits=16).data)(X)
    assert np.linalg.norm(y - Y) < record["probes"]["max_drift"] * np.linalg.norm(Y - X)
