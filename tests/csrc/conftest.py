import numpy as np
import pytest
from hdcc.compiler import compile_mesh

from ..random_models import random_model
from ..random_programs import random_inputs, random_program
from .hostile import crafted
from .hostile_models import crafted_models, crafted_streams, model_of
from .toolchains import HERE, ROOT
from .vector_format import TYPES, Case, ModelCase, refused


def _mesh_entries():
    yield from (refused(*file) for file in crafted())
    for seed in range(24):
        case = Case(f"random-{seed}", random_program(seed))
        x = random_inputs(case.program, 3 + 2 * seed, seed)
        yield case.run(x, ["float32", list(TYPES)[1 + seed % 3]]).text
    x = np.load(ROOT / "tests/data/inputs.npy")
    case = Case("real", compile_mesh(ROOT / "tests/data/causal-two-stage.npz", x).data)
    yield case.run(x[0, :15], ["float32"]).text


def _model_entries(compiled):
    yield from (refused(*file, "refused-model") for file in crafted_models())
    yield ModelCase("sound", model_of()).text
    yield from (refused(*saved, "refused-stream") for saved in crafted_streams())
    for seed in 0, 2, 4, 5, 10, 21:
        case = ModelCase(f"random-model-{seed}", random_model(seed, mesh=seed % 2))
        yield case.run(np.random.default_rng(seed).integers(24, size=9)).stream().text
    case = ModelCase("compiled", compiled.read_bytes())
    case.write(case.model.encode("The é"), 12, temperature=0.8, top_k=40, seed=7)
    yield case.stream().spelled().text


@pytest.fixture(scope="session")
def vectors(tmp_path_factory, compiled_model):
    """The stored vectors, crafted files, and the literal engine's results on larger artifacts."""
    stored = [path.read_text() for path in sorted(HERE.glob("vectors/*.txt"))]
    path = tmp_path_factory.mktemp("vectors") / "all.txt"
    path.write_text("".join([*stored, *_mesh_entries(), *_model_entries(compiled_model)]))
    return path
