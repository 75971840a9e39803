"""Both engines against Python's exact integers, where roundings and sums go wrong."""

import hashlib
from fractions import Fraction

import numpy as np
import pytest
from hdcc.runtime import kernel_sets, load
from hdcc.runtime.format.artifact import Artifact, encode
from hdcc.runtime.format.ir import Opcode, Operation, to_planes


@pytest.fixture(params=["literal", *kernel_sets()])
def build(request):
    options = {"engine": "literal"} if request.param == "literal" else {"isa": request.param}

    def build(width, *steps, input_bits=30):
        operations = [Operation(Opcode.INPUT, width, (), {}, {})]
        operations += [Operation(code, width, *rest) for code, *rest in steps]
        return load(encode(Artifact(operations, 0, input_bits)), **options)

    return build


def update(program, u):
    return (program.q24(u) - u).tolist()


def trim(n):
    unit = 1 << max(abs(n).bit_length() - 24, 0)
    return round(Fraction(n, unit)) * unit


CLIP = Opcode.CLIP, (0,), {"bits": 29}, {}


def projection(weights, weight_bits, operand_bits, multiplier=1, exponent=0, escape=-1):
    zeros = np.zeros(len(weights))
    narrow = {"bits": operand_bits, "centre_shift": 0, "escape": escape}
    tables = {"multipliers": zeros + multiplier, "exponents": zeros + exponent}
    tables["planes"] = to_planes(weights, weight_bits)
    return (
        (Opcode.CONSTANT, (), {"shift": 0}, {"values": zeros}),
        (Opcode.NARROW, (0,), narrow, {"centres": zeros, "gains": zeros}),
        (Opcode.PROJECT, (2, 1), {"bits": weight_bits}, tables),
    )


@pytest.mark.parametrize("shift", range(1, 22))
def test_ties_go_to_even_at_every_shift(build, shift):
    ties = np.arange(-7, 8, 2) << (shift - 1)
    u = np.concatenate([ties - 1, ties, ties + 1])[None]
    expected = [[round(Fraction(int(n), 1 << shift)) for n in u[0]]]
    assert update(build(24, CLIP, (Opcode.DECAY, (1,), {"shift": shift}, {})), u) == expected

    # The same ties in narrow, whose exponent a last channel sets, and in a projection's rescaling.
    identity = np.eye(25, dtype=int)
    program = build(25, *projection(identity, 2, 8, exponent=-shift))
    assert update(program, np.append(u, [[100 << shift]], axis=1))[0][:24] == expected[0]
    if shift < 13:
        assert (
            update(build(24, *projection(identity[1:, 1:], 2, 16, exponent=-shift)), u) == expected
        )


def test_the_float_boundary_rounds_ties_to_even(build):
    x = np.arange(-7, 8, 2, dtype=np.float32)[None] * np.float32(2.0**-25)
    assert ((build(8, CLIP)(x) - x) * 2**24).tolist() == [[-4, -2, -2, 0, 0, 2, 2, 4]]


def test_prefix_means_are_true_division_of_either_sign(build):
    rng = np.random.default_rng(0)
    u = rng.integers(-3, 3, (300, 20)) << np.arange(20) * 27 // 19
    sums = np.cumsum(u, axis=0).tolist()
    expected = [[round(Fraction(n, t + 1)) for n in row] for t, row in enumerate(sums)]
    assert update(build(20, CLIP, (Opcode.PREFIX_MEAN, (1,), {}, {})), u) == expected


@pytest.mark.parametrize("position", [40, 1000, 2**16 - 9, 10**6 + 1, 2**28 - 12, 2**30 - 30])
def test_prefix_means_far_into_a_stream_tell_ties_from_their_neighbours(build, position):
    """Each sum is made to land on a tie, or one unit to either side of it."""
    rng, width = np.random.default_rng(position), 48
    program = build(width, CLIP, (Opcode.PREFIX_MEAN, (1,), {}, {}))
    means = rng.integers(-(2**22), 2**22, width)
    state = np.array([position, *means, *np.full(width, position // 2)], "<i4").tobytes()
    state = program.fresh_state[:20] + state
    stream = program.stream(state + hashlib.sha256(state).digest())
    counts = position + np.arange(25)[:, None]
    moves = rng.integers(0, 2**22 // position + 1, (25, width))
    sums = (means + moves) * counts + counts // 2 + rng.integers(-1, 2, (25, width))
    sums[0] = means * position + position // 2
    u = np.diff(sums, axis=0)
    expected = [
        [round(Fraction(n, position + t)) for n in row] for t, row in enumerate(sums.tolist())
    ]
    assert update(stream, u) == expected[1:]


@pytest.mark.parametrize("tokens", [1, 31])
@pytest.mark.parametrize(
    ("weight_bits", "operand_bits", "escape"),
    [*((bits, 8, escape) for bits in range(2, 9) for escape in (-1, 0)), (16, 16, -1)],
)
def test_extreme_operands_of_both_signs_never_saturate(
    build, tokens, weight_bits, operand_bits, escape
):
    """Every plane has bit 63 set, and with 16 bits the rescaled sums pass 2^53."""
    width, top = 640, 1 << (weight_bits - 1)
    largest = 127 if operand_bits == 8 and escape < 0 else 32767
    weights = np.resize([-top, top - 1, -top, -1], width)[:, None].repeat(width, 1)
    weights[2::4, ::2] = top - 1
    u = np.resize([largest, -largest], tokens)[:, None].repeat(width, 1)
    shift = 9 if escape < 0 else 0
    program = build(
        width, *projection(weights, weight_bits, operand_bits, 255, 4, escape), input_bits=24
    )
    expected = [[trim(trim(n) * 255) << 4 + shift for n in row] for row in (u @ weights.T).tolist()]
    assert update(program, u << shift) == expected
