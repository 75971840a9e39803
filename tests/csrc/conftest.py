import numpy as np
import pytest
from hdcc.compiler import compile_mesh

from ..random_programs import random_inputs, random_program
from .hostile import crafted
from .toolchains import HERE, ROOT
from .vector_format import TYPES, Case, refused


@pytest.fixture(scope="session")
def vectors(tmp_path_factory):
    """The stored vectors, crafted files, and the literal engine's results on larger programs."""
    entries = [path.read_text() for path in sorted(HERE.glob("vectors/*.txt"))]
    entries += [refused(*file) for file in crafted()]
    for seed in range(24):
        case = Case(f"random-{seed}", random_program(seed))
        x = random_inputs(case.program, 3 + 2 * seed, seed)
        entries.append(case.run(x, ["float32", list(TYPES)[1 + seed % 3]]).text)
    x = np.load(ROOT / "tests/data/inputs.npy")
    case = Case("real", compile_mesh(ROOT / "tests/data/causal-two-stage.npz", x).data)
    entries.append(case.run(x[0, :15], ["float32"]).text)
    path = tmp_path_factory.mktemp("vectors") / "all.txt"
    path.write_text("".join(entries))
    return path
