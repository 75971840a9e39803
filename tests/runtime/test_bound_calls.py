"""A call prepared once gives the bits and the errors of an ordinary one."""

import ml_dtypes
import numpy as np
import pytest
from hdcc.compiler import Mesh, compile_mesh
from hdcc.runtime import Chain, InputError, load
from hdcc.runtime.bound import BoundCall


def program(scale, engine="fast"):
    random = np.random.default_rng(0)
    shapes = {"E": (4, 24), "c": (4,), "C": (4, 25), "D": (24, 4), "b": (24,)}
    weights = {key: random.normal(size=shape) / 4 for key, shape in shapes.items()}
    return load(compile_mesh(Mesh("causal", weights, scale)).data, engine=engine)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("scales", [[2.0], [2.0, 0.5, 8.0]])
@pytest.mark.parametrize("engine", ["fast", "literal"])
def test_it_equals_one_pass_and_survives_a_bad_token(dtype, scales, engine):
    programs = [program(scale, engine) for scale in scales]
    runner = Chain(programs) if len(programs) > 1 else programs[0]
    rows = np.random.default_rng(1).normal(size=(7, 24)).astype(dtype)
    x, y = np.empty((2, 1, 24), dtype)
    call = BoundCall(runner.stream(), x, y)
    for row, expected in zip(rows, runner(rows).astype(dtype), strict=True):
        x[0, 3] = np.nan
        with pytest.raises(InputError, match="channel"):
            call()
        x[0] = row
        call()
        assert y[0].tobytes() == expected.tobytes()


def test_a_failure_late_in_a_chain_moves_no_state():
    stream = Chain([program(2.0**20), program(2.0**-20)]).stream()
    x, y = np.full((2, 1, 24), 2.0**22, np.float32)
    before = stream.save()
    with pytest.raises(InputError, match="gives program 1 a value past its limit"):
        BoundCall(stream, x, y)()
    assert stream.save() == before


def test_bound_to_a_program_it_starts_fresh_each_time():
    runner = Chain([program(2.0), program(0.5)])
    x = np.random.default_rng(2).normal(size=(30, 24)).astype(np.float32)
    call = BoundCall(runner, x, np.empty_like(x))
    assert call().tobytes() == call().tobytes() == runner(x).tobytes()
