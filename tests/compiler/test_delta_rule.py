"""The gated delta rule and Mamba-2's state in a mesh: on each host's arrays, and compiled."""

import hashlib
from functools import partial
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest
import torch
from hdcc.compiler import Mesh, compile_mesh
from hdcc.compiler.graph.arrays import ArrayOps
from hdcc.compiler.mesh.features import FORMS, Form
from hdcc.compiler.mesh.floating import FloatProgram
from hdcc.runtime import ArtifactError, kernel_sets, load
from hdcc.runtime.format.artifact import DIGEST_SIZE, Artifact, encode
from hdcc.runtime.format.ir import Opcode

from ..csrc.write_vectors import Draft

KEY_HEADS, HEADS, KEYS, VALUES = 2, 4, 2 * 9, 4 * 5
ENDS = np.cumsum([KEYS, KEYS, VALUES, HEADS, HEADS])


def token_by_token(q, k, v, forgets, writes, key_heads):
    heads = forgets.shape[1]
    q, k = (x.reshape(len(x), key_heads, -1).repeat(heads // key_heads, 1) for x in (q, k))
    q, k = (x / np.sqrt((x * x).sum(2, keepdims=True) + 1e-6) for x in (q, k))
    v, results = v.reshape(len(v), heads, -1), []
    state = np.zeros((heads, k.shape[2], v.shape[2]))
    for t in range(len(v)):
        state *= 1 - forgets[t].clip(0, 1)[:, None, None]
        change = writes[t].clip(0, 1)[:, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
        state += k[t][:, :, None] * change[:, None]
        results.append(np.einsum("hkv,hk->hv", state, q[t]).ravel())
    return np.array(results)


@pytest.mark.parametrize(
    ("xp", "array"), [(np, np.array), (torch, torch.tensor), (mx, mx.array)], ids=["np", "pt", "mx"]
)
def test_on_arrays_it_is_the_plain_loop_in_any_chunks(xp, array):
    x = np.random.default_rng(0).normal(size=(2, 90, ENDS[-1])).astype(np.float32)
    x[0, :, KEYS : 2 * KEYS], x[0, :, ENDS[2] :] = 1, np.repeat([0, 1], HEADS)  # one key, in full
    first, found = ArrayOps(xp), []
    for part in x[:, :37], x[:, 37:]:
        ops = ArrayOps(xp, first.after(37)) if found else first
        found.append(ops.delta_rule(*map(array, np.split(part, ENDS[:-1], 2)), KEY_HEADS))
    expected = [token_by_token(*np.split(own, ENDS[:-1], 1), KEY_HEADS) for own in x]
    np.testing.assert_allclose(np.concatenate(found, 1), expected, atol=1e-5)


def recalling(corrects, ops, w, u):
    z = ops.clip(ops.affine("E", u, w["E"], w["c"]))
    parts = (ops.channels(z, start, stop) for start, stop in pairwise([0, *ENDS]))
    return ops.affine("D", ops.clip(ops.delta_rule(*parts, KEY_HEADS, corrects)), w["D"], w["b"])


@pytest.fixture(params=[True, False], ids=["delta rule", "state space"])
def mesh(monkeypatch, request):
    form = Form(("E", "D"), ("c", "b"), (), dict, partial(recalling, request.param))
    monkeypatch.setitem(FORMS, "recalling", form)
    rng = np.random.default_rng(0)
    weights = {"E": rng.normal(size=(ENDS[-1], 24)) / 5, "D": rng.normal(size=(24, VALUES))}
    weights["E"][ENDS[2] :] /= 50
    weights["c"] = np.r_[np.zeros(ENDS[2]), 0, 0.01, 0.1, 1, np.full(HEADS, 0.5)]
    return Mesh("recalling", weights | {"b": np.zeros(24)}, 1.0)


def test_a_mesh_that_uses_it_compiles_and_streams_alike_in_every_engine(mesh):
    x = np.random.default_rng(1).normal(size=(70, 24)).astype(np.float32)
    data, wanted = compile_mesh(mesh).data, FloatProgram(mesh)(x) - x
    literal = load(data, "literal")
    expected = literal(x)
    assert np.linalg.norm(expected - x - wanted) < 0.01 * np.linalg.norm(wanted)
    for program in literal, *(load(data, isa=isa, threads=2) for isa in kernel_sets()):
        stream = program.stream()
        found = [stream(x[:1]), stream(x[1:30])]
        other = literal.stream(stream.copy().save())
        found.append(other(x[30:33]))
        found.append(program.stream(other.save())(x[33:]))
        assert np.concatenate(found).tobytes() == expected.tobytes()


def alone(key_width=128, width=64):
    """A program of one head, whose input is its five arguments, and whose update is its result."""
    ends = np.cumsum([0, key_width, key_width, width, 1, 1])
    d = Draft(int(ends[-1]), 46)
    given = [
        d.push(Opcode.GATHER, int(b - a), 0, indices=np.arange(a, b)) for a, b in pairwise(ends)
    ]
    shape = {"heads": 1, "key_heads": 1, "key_width": key_width}
    shape["epsilon_root"] = round(1e-3 / key_width**0.5 * 2**24)
    result = d.push(Opcode.DELTA_RULE, width, *given, **shape)
    d.push(Opcode.GATHER, int(ends[-1]), result, indices=np.arange(ends[-1]) % width)
    return load(encode(Artifact(d.operations, 0, 46))), ends[1:-1]


@pytest.mark.parametrize(
    ("forget", "write", "size"),
    [(0, 1, 1), (0, 1e-3, 1), (1e-5, 0.01, 0.01), (0.01, 0.5, 3000), (0.9, 0.9, 0.01)],
)
def test_the_error_of_the_operation_alone_is_small_and_does_not_grow(forget, write, size):
    (program, ends), rng = alone(), np.random.default_rng(0)
    x = rng.normal(0.3, 1, size=(6000, program.width))
    x[:, ends[1] : ends[2]] *= size
    x[:, ends[2] :] = rng.random((len(x), 2)) * [forget, write]
    u = np.rint(x * 2**24).astype(np.int64)
    expected = token_by_token(*np.split(u / 2**24, ends, 1), 1)
    errors = (program.q24(u) - u)[:, :64] / 2**24 - expected
    early, late = (
        np.linalg.norm(errors[part]) / np.linalg.norm(expected[part])
        for part in (np.s_[100:600], np.s_[-500:])
    )
    assert late < min(1.5 * early, 1e-3)


def test_a_huge_token_that_is_written_over_leaves_no_coarseness_behind():
    (program, ends), rng = alone(key_width=4), np.random.default_rng(0)
    x = rng.normal(size=(300, program.width)) / 100
    x[:, ends[2] :] = 0, 1
    x[0, ends[1] : ends[2]] = 50_000
    expected = token_by_token(*np.split(x, ends, 1), 1)[-50:]
    found = (program(x.astype(np.float32)) - x)[-50:, :64]
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


def test_a_saved_state_that_is_out_of_range_is_refused():
    program, _ = alone(2, 2)
    stream = program.stream()
    stream(np.ones(program.width, np.float32))

    def restore(place, word):
        words = np.frombuffer(stream.save()[:-DIGEST_SIZE], "<i4").copy()
        words[place] = np.float32(word).view("i4") if isinstance(word, float) else word
        program.stream(words.tobytes() + hashlib.sha256(words).digest())

    position, size, cell, most = 5, 7, 8, 2**29 + 2**14
    for place, word in (position, 9), (size, 2.0**52), (size, 0), (cell, most), (cell, -most):
        restore(place, word)
    sizes = [(size, word) for word in (0.5, -0.0, -1.0, 2.0**53, np.nan)]
    for place, word in (position, 0), *sizes, (cell, most + 1), (cell, -(2**31)):
        with pytest.raises(ArtifactError):
            restore(place, word)
