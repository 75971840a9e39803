"""Arrays as callers really have them, bad inputs, and streams."""

import copy
import pickle
import resource

import numpy as np
import pytest
from hdcc.compiler import FloatProgram, compile_mesh, read_mesh
from hdcc.runtime import ArtifactError, HdccError, InputError, load
from hdcc.runtime.fast.native import lib


@pytest.fixture(params=["fast", "literal"])
def program(request, causal):
    return load(causal, request.param)


LAYOUTS = {
    "every other token": lambda x: np.repeat(x, 2, axis=0)[::2],
    "some columns": lambda x: np.hstack([x, x])[:, :576],
    "transposed": lambda x: np.ascontiguousarray(x.T).T,
    "reversed": lambda x: x[::-1].copy()[::-1],
    "float16": lambda x: x.astype(np.float16),
    "float64": lambda x: x.astype(np.float64),
    "big-endian": lambda x: x.astype(">f4"),
    "misaligned": lambda x: np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(
        x.shape
    ),
    "lists": lambda x: x.tolist(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_bits(program, real_inputs, layout):
    x = real_inputs[0, :30].astype(np.float16).astype(np.float32)
    assert program(LAYOUTS[layout](x)).tobytes() == program(x).tobytes()
    assert program.stream()(LAYOUTS[layout](x)).tobytes() == program(x).tobytes()


def test_shapes(program, real_inputs):
    assert np.array_equal(program(real_inputs), [program(x) for x in real_inputs])
    assert np.array_equal(program(real_inputs[0, 0]), program(real_inputs[0])[0])
    for shape in [(0, 576), (2, 0, 576), (0, 3, 576)]:
        assert program(np.empty(shape, np.float32)).shape == shape
    assert program.stream()(np.empty((0, 576))).shape == (0, 576)


def test_out_may_be_the_input_overlap_it_or_be_strided(program, real_inputs):
    expected = program(real_inputs[0])
    x = real_inputs[0].copy()
    assert program(x, out=x) is x and np.array_equal(x, expected)
    table = np.vstack([real_inputs[0], expected[:1]])
    assert np.array_equal(program.stream()(table[:-1], out=table[1:]), expected)
    strided = np.empty((576, 64), np.float32).T
    assert np.array_equal(program.stream()(real_inputs[0], out=strided), expected)


@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        (np.zeros((3, 575)), None, r"\[3, 575\].*\[tokens, 576\]"),
        (np.zeros((3, 576), int), None, "int64; expected floats"),
        (np.zeros((3, 576), "f4"), np.zeros((2, 576), "f4"), r"out must be.*\[3, 576\]"),
        (np.zeros((3, 576), "f4"), np.zeros((3, 576)), "out must be"),
        (np.zeros((3, 576), "f4"), np.broadcast_to(np.float32(0), (3, 576)), "read-only"),
    ],
)
def test_wrong_arrays_are_named(program, x, out, message):
    with pytest.raises(InputError, match=message):
        program(x, out)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, -(2.0**29) * 1.0001])
@pytest.mark.parametrize("token", [0, 57])
def test_a_bad_value_is_named_and_loses_nothing(program, real_inputs, value, token):
    stream = program.stream()
    stream(real_inputs[0, :5])
    before, x = stream.save(), real_inputs[1].copy()
    for channel in (17, 507):
        x[token, channel] = value
        given = x.tobytes()
        for out in (None, x):
            with pytest.raises(InputError, match=f"token {token}, channel {channel} is"):
                stream(x, out)
            assert stream.save() == before and x.tobytes() == given
        x[token, channel] = 0


def test_one_bad_sequence_moves_no_stream(program, real_inputs):
    streams, x = [program.stream() for _ in range(3)], real_inputs[0, :9].copy()
    x[7, 2] = np.nan
    with pytest.raises(InputError, match="sequence 2, token 1, channel 2"):
        program.advance(streams, x, [3, 3, 3])
    assert [stream.position for stream in streams] == [0, 0, 0]
    with pytest.raises(HdccError, match="already in use"):
        program.advance([streams[0]] * 2, x[:2], [1, 1])


def test_the_integer_entry_refuses_what_is_past_the_limit(program):
    u = np.zeros((2, 576), np.int64)
    for value in (2**46 + 1, -(2**63), 2**63 - 1):
        u[1, 5] = value
        with pytest.raises(InputError, match=f"token 1, channel 5 is {value}"):
            program.q24(u)


def test_a_stream_forks_by_copy_save_or_pickle(program, causal, real_inputs):
    x, stream = real_inputs[0], program.stream()
    stream(x[:11])
    forks = [stream.copy(), copy.deepcopy(stream), pickle.loads(pickle.dumps(stream))]
    forks += [load(causal, engine).stream(stream.save()) for engine in ("fast", "literal")]
    for each in (stream, *forks):
        assert each.position == 11
        assert np.array_equal(each(x[11:]), program(x)[11:])


def test_a_stream_belongs_to_its_program(program, data):
    other = load(compile_mesh(data / "causal.npz").data)
    with pytest.raises(ArtifactError, match="not a stream state of this program"):
        program.stream(other.stream().save())
    with pytest.raises(InputError, match="another program"):
        program.advance([other.stream()], np.zeros((1, 576)), [1])


@pytest.mark.parametrize("name", ["causal", "multiscale"])
def test_100_000_tokens_stay_within_the_drift_in_constant_memory(data, real_inputs, name):
    mesh = read_mesh(data / f"{name}.npz")
    stream = load(compile_mesh(mesh, real_inputs[0]).data).stream()
    floating, rng = FloatProgram(mesh).stream(), np.random.default_rng(0)
    size, peaks = len(stream.save()), []
    for chunk in range(100):
        x = real_inputs[1, rng.integers(1, 64, 1000)]
        x[0] = x[0] if chunk else real_inputs[1, 0]
        expected = floating(x)
        assert np.linalg.norm(stream(x) - expected) <= 0.05 * np.linalg.norm(expected - x)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    assert (stream.position, len(stream.save())) == (100_000, size)
    assert peaks[-1] <= peaks[9] * 1.02


def test_an_interrupted_float32_call_is_taken_back(causal, real_inputs, monkeypatch):
    """Ctrl-C lands when C returns, by which time the state has moved."""
    program, x = load(causal), real_inputs[0]
    stream = program.stream()
    stream(x[:3])
    before = stream.save()

    def interrupted(*arguments):
        assert not lib.hdcc_step(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hdcc.runtime.fast.engine._step", interrupted)
        stream(x[3:9])
    assert stream.save() == before
    assert stream(x[3:9]).tobytes() == program(x[:9])[3:].tobytes()


def test_a_bfloat16_tensor_of_torch_is_taken_exactly(causal, real_inputs):
    import torch

    program, x = load(causal), torch.tensor(real_inputs[0]).bfloat16()
    expected = program(x.float().numpy()).tobytes()
    assert program(x).tobytes() == program.stream()(x).tobytes() == expected
