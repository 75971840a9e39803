"""Fast equals literal on every bit, on every kernel set, however the tokens arrive."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hdcc.compiler import compile_mesh, read_mesh
from hdcc.runtime import Chain, kernel_sets, load
from hdcc.runtime.format.ir import DESCRIPTIONS, Opcode
from hdcc.runtime.rows import to_q24
from hdcc.runtime.verify.differences import Verifier, worst_cases

from ..random_programs import random_inputs, random_program


def any_program(seed):
    return random_program(seed, also=(Opcode.DELTA_RULE, Opcode.STATE_SPACE) * (seed % 2))


def same(a, b):
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.mark.parametrize("seed", range(60))
def test_every_value_of_a_random_program_agrees_and_is_within_its_proof(seed):
    verifier = Verifier(any_program(seed))
    literal = verifier.literal
    x = random_inputs(literal, 61, seed)
    u = to_q24(x, literal.artifact.exponent)
    u -= np.sign(u) * (np.arange(literal.width) % 3)  # more bits than a float32 has
    stream = literal.stream()
    expected = literal.engine.values(stream.state, u)
    for op, proof, value in zip(
        literal.artifact.operations, literal.proofs(), expected, strict=True
    ):
        assert proof.low <= value[:, : op.width].min() <= value[:, : op.width].max() <= proof.high
    for fast in verifier.fast:
        stream = fast.stream()
        assert all(map(same, fast.engine.values(stream.state, u), expected)), fast.isa
    for name, rows in [("floats", x), ("Q24", u), *worst_cases(literal)]:
        assert verifier.check(rows) is None, name


def test_the_random_programs_use_every_operation_of_a_mesh():
    programs = [load(any_program(seed)) for seed in range(20)]
    expected = {code for code, row in DESCRIPTIONS.items() if not row.needs_model}
    assert {op.code for p in programs for op in p.artifact.operations} == expected


@pytest.mark.parametrize("seed", range(100, 120))
def test_chunking_batching_and_threads_change_nothing(seed):
    rng, data = np.random.default_rng(seed), any_program(seed)
    literal = load(data, "literal")
    sequences = [random_inputs(literal, n, seed + n) for n in (1, 23, 24, 25, 70, 130)]
    program = load(data, isa=rng.choice(kernel_sets()), threads=1 + seed % 3)
    streams = [program.stream() for _ in sequences]
    outputs = [[] for _ in sequences]
    while any(s.position < len(x) for s, x in zip(streams, sequences, strict=True)):
        chunks = [
            x[s.position :][: rng.choice([0, 1, 1, 2, 5, 13, 30])]
            for s, x in zip(streams, sequences, strict=True)
        ]
        lengths = [len(chunk) for chunk in chunks]
        y = program.advance(streams, np.concatenate(chunks), lengths)
        for output, part in zip(outputs, np.split(y, np.cumsum(lengths)), strict=False):
            output.append(part)
    for x, output in zip(sequences, outputs, strict=True):
        assert same(np.concatenate(output), literal(x))
        assert same(program(x), literal(x))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("isa", kernel_sets())
def test_16_bit_rows_agree_on_every_finite_pattern(causal, dtype, isa):
    patterns = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        patterns = patterns[np.abs(patterns.astype(np.float32)) < 2**20]
    x = np.resize(patterns, (120, 576))
    fast, literal = load(causal, isa=isa), load(causal, "literal")
    assert same(fast(x), literal(x.astype(np.float32)))
    assert same(fast(x, np.empty_like(x)), literal(x, np.empty_like(x)))


def test_a_chain_is_q24_handed_on_and_rescaled(data, real_inputs):
    mesh = read_mesh(data / "multiscale.npz")
    artifacts = [compile_mesh(replace(mesh, scale=s)).data for s in (128.0, 512.0, 64.0)]
    first, second, third = programs = [load(artifact) for artifact in artifacts]
    x = real_inputs[0]
    u = np.rint(first.q24(to_q24(x, 7)) / 4).astype(np.int64)
    expected = (third.q24(second.q24(u) * 8) * (64 / 2**24)).astype(np.float32)
    assert same(Chain(programs)(x), expected)
    literal = Chain([load(artifact, "literal") for artifact in artifacts])
    stream = Chain(programs).stream()
    start = stream(x[:9])
    assert same(np.concatenate([start, literal.stream(stream.save())(x[9:])]), expected)
