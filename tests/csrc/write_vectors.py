"""How the stored vectors were drawn: `python -m tests.csrc.write_vectors FOLDER`.

The stored ones pin every later release, so add to them and never replace them.
"""

import hashlib
import sys
from pathlib import Path

import numpy as np
from hdcc.runtime.format.ir import MUTED, NO_ESCAPE, Opcode, to_planes

from ..random_programs import Builder, random_inputs
from .vector_format import TYPES, Case, comment

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129)
OPERANDS = {"8": (8, NO_ESCAPE), "8-escaping": (8, 19), "16": (16, NO_ESCAPE)}


class Draft(Builder):
    def __init__(self, width, input_bits=40, exponent=0, seed=0):
        super().__init__(seed, width)
        self.header = exponent, input_bits

    def map(self, code, *arguments, **parameters):
        return self.push(code, self.width(arguments[0]), *arguments, **parameters)

    def turned(self, source):
        """Each channel's neighbour, for a second argument."""
        return self.map(Opcode.GATHER, source, indices=np.roll(range(self.width(source)), 1))

    def q32(self, source, bits=28):
        return self.map(Opcode.CLIP, source, bits=bits)

    def operand(self, source, kind, shift=0, centres=0, gains=0):
        (bits, escape), zeros = OPERANDS[kind], np.zeros(self.width(source), int)
        tables = {"centres": zeros + centres, "gains": zeros + gains}
        return self.map(
            Opcode.NARROW, source, bits=bits, centre_shift=shift, escape=escape, **tables
        )

    def zeros(self, width):
        return self.push(Opcode.CONSTANT, width, shift=0, values=np.zeros(width))

    def product(self, operand, weights, bits, exponent, addend=None, multipliers=None):
        rows = len(weights)
        return self.push(
            Opcode.PROJECT,
            rows,
            operand,
            self.zeros(rows) if addend is None else addend,
            bits=bits,
            multipliers=self.rng.integers(1, 256, rows) if multipliers is None else multipliers,
            exponents=np.full(rows, exponent),
            planes=to_planes(np.asarray(weights), bits),
        )

    def weights(self, rows, columns, bits):
        return self.rng.integers(-1 << bits - 1, 1 << bits - 1, (rows, columns))

    def case(self, name):
        return Case(name, self.data())


def edges(width, bits=40):
    """Q24 rows of zeros, limits, clip bounds, and ties and near-ties of trimming."""
    sizes = [0, 1, 2, 3, 1 << 23, 3 << 23, 1 << bits, (1 << bits) - 1]
    sizes += [(1 << 24) + n for n in (-1, 0, 1, 3)] + [(1 << 28) + n for n in (-16, 0, 16, 17, 48)]
    values = np.array(sizes + [-size for size in sizes])
    return np.resize(
        np.random.default_rng(1).permutation(values), (-(-len(values) // width), width)
    )


def noise(tokens, width, bits=27):
    return np.random.default_rng(2).integers(-1 << bits, 1 << bits, (tokens, width))


def operations():
    yield comment("Each operation, with arguments of each type. The last value is the update.")
    rows = np.concatenate([noise(2, 5), edges(5)])
    for code in (Opcode.RELU, Opcode.FIRST, Opcode.GATHER):
        for kind in ("q64", "q32"):
            d = Draft(5)
            tables = {"indices": np.array([4, 0, 0, 2, 1])} if code is Opcode.GATHER else {}
            d.map(code, d.q32(0) if kind == "q32" else 0, **tables)
            yield d.case(f"{code.name.lower()}-{kind}").run(rows).text
    for code in (Opcode.ADD, Opcode.BIND, Opcode.NORMALISE, Opcode.FIRST, Opcode.CONCATENATE):
        for kinds in (("q64", "q64"), ("q32", "q64"), ("q32", "q32")):
            d = Draft(5)
            # A decay gives q32 values of more than 24 significant bits.
            a, b = (
                d.map(Opcode.DECAY, d.q32(value), shift=1) if kind == "q32" else value
                for value, kind in zip((0, d.turned(0)), kinds, strict=True)
            )
            if code is Opcode.CONCATENATE:
                d.push(Opcode.GATHER, 5, d.push(code, 10, a, b), indices=np.arange(3, 8))
            else:
                d.map(code, a, b)
            yield d.case("-".join([code.name.lower(), *kinds])).run(rows).text
    for shift in (0, 30):
        d, values = Draft(5), np.array([-(2**31), 2**31 - 1, 2**24 + 1, -(2**24) - 3, 0])
        d.push(Opcode.CONSTANT, 5, shift=shift, values=values)
        yield d.case(f"constant-{shift}").run(rows[:2]).text
    for bits in (0, 28, 29):
        d = Draft(5)
        d.q32(0, bits)
        yield d.case(f"clip-{bits}").run(rows).text

    yield comment("normalise: a row of zeros, one of ones, and a result that is held to 2^40.")
    d = Draft(3, 46)
    d.push(Opcode.NORMALISE, 3, 0, d.push(Opcode.GATHER, 1, 0, indices=np.array([2])))
    rows = np.array([[5, 6, 0], [1, -1, 1], [2**46, -(2**46), 1], [7, 2**20, 4095], [1, 2, 8191]])
    yield d.case("normalise-extremes").run(rows).text

    yield comment("bind: ties of both signs.")
    d = Draft(8)
    d.map(Opcode.BIND, 0, d.push(Opcode.CONSTANT, 8, shift=0, values=np.full(8, 2**23)))
    yield d.case("bind-ties").run(np.arange(-7, 9, 2)[None]).text


def memories():
    yield comment("Memories, over more tokens than an engine is likely to take at once.")
    rows = np.concatenate([noise(40, 2, 2), noise(30, 2, 30)])
    for name, code, parameters in [
        ("lag-1", Opcode.LAG, {"tokens": 1}),
        ("lag-50", Opcode.LAG, {"tokens": 50}),
        ("prefix_mean", Opcode.PREFIX_MEAN, {}),
        ("decay-5", Opcode.DECAY, {"shift": 5}),
    ]:
        d = Draft(2)
        d.map(code, d.q32(0, 29), **parameters)
        yield d.case(name).run(rows).text

    yield comment("decay: ties of both signs and both parities, at every shift.")
    for shift in range(1, 25):
        d = Draft(4)
        d.map(Opcode.DECAY, d.q32(0), shift=shift)
        yield d.case(f"decay-ties-{shift}").run(np.array([[1, 3, -1, -3]]) << shift - 1).text

    yield comment("prefix_mean: ties and extremes at the last positions that a sequence may have.")
    d = Draft(4)
    d.map(Opcode.PREFIX_MEAN, d.q32(0, 29))
    case, position = d.case("prefix_mean-late"), 2**30 - 3
    half = position // 2
    words = np.array([position, 1, -3, 1 - 2**29, 2**29 - 1, half, -half, half, -half], "<i4")
    state = case.program.fresh_state[:20] + words.tobytes()
    case.resume(state + hashlib.sha256(state).digest())
    yield case.run(np.array([[2, -4, 2**29, -(2**29)]] * 3)).text


def projections():
    yield comment("narrow, seen through an identity: where exponents step up, and tokens escape.")
    peaks = np.array([[2**n - 1, -(2**n), 2 ** (n + 1) - 1, 2 - 2 ** (n + 1)] for n in (7, 15)])
    peaks = np.concatenate([[0, 127, -32767], peaks.ravel() << 3, [127 << 19, 255 << 18, 1 << 40]])
    rows = np.stack([peaks, peaks * 3 // 16, -peaks // 2, np.full_like(peaks, 24)], axis=1)
    for kind in OPERANDS:
        for name, tables in (
            ("plain", {}),
            ("centred", {"shift": 9, "centres": [0, 32767, -32768, 0], "gains": [0, 15, 3, MUTED]}),
        ):
            d = Draft(4)
            d.product(d.operand(0, kind, **tables), np.eye(4), 2, 0, multipliers=np.ones(4))
            yield d.case(f"narrow-{kind}-{name}").run(rows).text

    yield comment("project: every weight width, with each kind of operand.")
    rows = np.concatenate([noise(2, 3, 25), noise(1, 3, 36)])
    for bits in range(2, 17):
        d, total = Draft(3, seed=bits), None
        for kind in OPERANDS:
            total = d.product(d.operand(0, kind), d.weights(3, 3, bits), bits, -bits - 7, total)
        yield d.case(f"project-{bits}").run(rows).text

    yield comment("project: ties of both signs at every shift, and the ends of the exponents.")
    for shift in (*range(1, 23), 100, -24):
        d, power = Draft(4, 24), np.clip(shift - 1, 0, 21)
        scales = 1 << min(power, 7), 1 << min(max(power - 7, 0), 13), 1 << max(power - 20, 0)
        weights = np.eye(4) * scales[1]
        d.product(d.operand(0, "16"), weights, 16, -shift, multipliers=np.full(4, scales[0]))
        yield d.case(f"project-ties{-shift:+}").run(np.array([[1, 3, -1, -3]]) * scales[2]).text

    yield comment("project: extreme operands and weights of both signs. Sums pass 2^32.")
    peaks = np.array([127, -127, 127, 127, -127, 127, -127, 32767 << 19, -32767 << 19])
    for bits, kind, depth in [(4, "8-escaping", 72), (8, "8-escaping", 520), (16, "16", 520)]:
        d = Draft(2, 34)
        operand = d.operand(d.push(Opcode.GATHER, depth, 0, indices=np.zeros(depth)), kind)
        extremes = np.array([[-1 << bits - 1], [(1 << bits - 1) - 1]])
        d.product(operand, extremes.repeat(depth, axis=1), bits, -bits - 10)
        yield d.case(f"project-extremes-{bits}").run(np.stack([peaks, peaks], axis=1)).text


def sizes():
    yield comment("Every operation in one program, at each boundary width.")
    for index, width in enumerate(SIZES):
        d, (bits, kind) = (
            Draft(3, 36, seed=width),
            [(8, "8-escaping"), (12, "16"), (4, "8")][index % 3],
        )
        wide = d.product(d.operand(0, kind), d.weights(width, 3, bits), bits, -bits - 7)
        z = d.q32(d.map(Opcode.NORMALISE, wide, wide), 26)
        memory = d.map(Opcode.DECAY, d.map(Opcode.LAG, z, tokens=1), shift=1)
        mixed = d.map(Opcode.ADD, memory, d.map(Opcode.PREFIX_MEAN, d.map(Opcode.RELU, z)))
        gated = d.map(Opcode.FIRST, d.map(Opcode.BIND, mixed, d.turned(z)), wide)
        joined = d.push(Opcode.CONCATENATE, width, gated)
        d.product(d.operand(joined, kind), d.weights(3, width, bits), bits, -bits - 9)
        case = d.case(f"width-{width}")
        case.input(np.concatenate([noise(8, 3, 24), noise(1, 3, 34)]))
        case.output("q24")
        yield case.text


def boundary():
    yield comment("Each format to each other, at the smallest, a middle and the largest scale.")
    for exponent in (-60, 3, 60):
        d = Draft(9, exponent=exponent)
        d.product(d.operand(0, "8"), d.weights(9, 9, 8), 8, -15)
        case = d.case(f"formats{exponent:+}")
        x = random_inputs(case.program, 2, 0)
        case.run(x, TYPES).run(x.astype(TYPES["bfloat16"]), TYPES).run(noise(2, 9), TYPES)
        yield case.text

    yield comment("With a zero update: signed zeros, subnormals, ties, and float16's overflow.")
    d = Draft(6, 46)
    d.zeros(6)
    case = d.case("floats")
    tiny = np.array([0, 1 << 31, 1, 1 << 31 | 1, 0x7FFFFF, 0x800000], "u4").view("f4")
    ties = np.array([1, 3, 5, -1, -3, 2047]) / 2**25
    halves = 1 + np.array([1, 3, 8, 24, 1.001, 8.001]) / 2**11
    large = [65504, 65519, 65520, -65520, 2**22, -(2**22)]
    case.run(np.array([tiny, ties, halves, large], "f4"), TYPES)
    case.run(np.array([[0, 0x8000, 1, 0x83FF, 0x400, 0x7BFF]], "u2").view("f2"), TYPES)
    case.run(np.array([[0, 0x8000, 1, 0x807F, 0x80, 0x4A80]], "u2").view(TYPES["bfloat16"]), TYPES)
    yield case.text

    yield comment("Q24 from a program of another scale; then inputs that are errors.")
    d = Draft(4, 30)
    d.map(Opcode.LAG, d.q32(0), tokens=1)
    case, odd = d.case("limits"), np.array([[1, 3, -1, -3]])
    case.run(odd, shift=-1).run(odd, shift=28).run(odd << 60, shift=-61).run(odd, shift=-120)
    case.run(odd * 0, shift=120).run(odd, shift=29).run(odd, shift=120)
    case.run(np.array([[2**62, -(2**62), 2**62 + 1, 0]]), shift=-40)
    for value in (2**30 + 1, -(2**63)):
        case.run(np.array([[2**30, -(2**30), 0, 0], [0, 0, value, value]]))
    for kind in ("float32", "bfloat16", "float16"):
        for value in (np.nan, np.inf, -np.inf, 64.5):
            case.run(np.array([[64, -64, 0, 0], [0, value, 0, value]]).astype(TYPES[kind]))
    yield case.run(np.array([[0, 0, 0, 1e30]], "f4")).text


if __name__ == "__main__":
    for group in (operations, memories, projections, sizes, boundary):
        Path(sys.argv[1], f"{group.__name__}.txt").write_text("".join(group()))
