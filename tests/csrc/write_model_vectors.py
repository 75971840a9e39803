"""How the stored vectors of whole models were drawn.

`python -m tests.csrc.write_model_vectors FOLDER` writes them. Add to them, and never replace them.
"""

import sys
from pathlib import Path

import numpy as np
from hdcc.runtime.format.ir import NO_ESCAPE, Opcode, to_planes
from hdcc.runtime.format.model_file import Role, Stage, encode_model
from hdcc.runtime.format.trellis import HALF_BITS

from .vector_format import ModelCase, comment
from .write_vectors import Draft

ONE = 1 << 24
WITH_A_PAST = Opcode.ATTEND, Opcode.CONVOLVE
PLACES = (np.arange(16)[:, None] + np.linspace(0, 1, 9)) / 16


def curve(function):
    """The 16 cubic pieces that follow a function on 0 to 1."""
    pieces = [np.polynomial.polynomial.polyfit(PLACES[0] * 16, function(x), 3) for x in PLACES]
    return np.rint(np.transpose(pieces) * ONE).astype(int)


SINE, GATE = curve(lambda x: np.sin(2 * np.pi * x)), curve(lambda x: 1 / (1 + np.exp(16 * x)))
WILD = np.random.default_rng(0).integers(-(2**31), 2**31, (4, 16)) >> np.arange(16) % 8


class StageDraft(Draft):
    def __init__(self, width, input_bits=46, exponent=0, seed=0):
        super().__init__(width, input_bits, exponent, seed)

    def constants(self, values, shift=0):
        return self.push(Opcode.CONSTANT, len(values), shift=shift, values=np.asarray(values))

    def times(self, source, factors=ONE, shift=0):
        """By default the same value, as a q64 that is not the input."""
        factors = self.constants(np.broadcast_to(factors, self.width(source)), shift)
        return self.map(Opcode.BIND, source, factors)

    def picked(self, source, indices):
        return self.push(Opcode.GATHER, len(indices), source, indices=np.asarray(indices))

    def spread(self, source, width, first=0):
        """So many channels, each one of the source's times a number from 1/2 to 1."""
        wide = self.picked(source, (first + np.arange(width)) % self.width(source))
        return self.times(wide, self.rng.integers(ONE // 2, ONE, width))

    def standardised(self, source, group=None, centred=0, root=53054):
        group = group or self.width(source)
        return self.map(Opcode.RMS_NORM, source, group=group, centred=centred, epsilon_root=root)

    def rotated(self, source, gains, centres=0, levels=6, shifts=(24, 0), bits=40):
        zeros = np.zeros(self.width(source), int)
        given = {"gain_shift": shifts[0], "centre_shift": shifts[1], "levels": levels, "bits": bits}
        given |= {"gains": zeros + gains, "centres": zeros + centres}
        return self.push(Opcode.HADAMARD, -(-len(zeros) >> levels) << levels, source, **given)

    def quantised(self, source, bits=8, escape=NO_ESCAPE):
        return self.map(Opcode.QUANTISE, source, bits=bits, escape=escape)

    def mapped(self, operand, rows, bits=8):
        return self.product(operand, self.weights(rows, self.width(operand), bits), bits, -bits - 8)

    def coded(self, operand, rows, half_bits, addend=None, levels=None):
        """A `project_trellis` of random strands, and by default of levels whose sums wrap."""
        size = self.width(operand) // 64 * half_bits
        return self.push(
            Opcode.PROJECT_TRELLIS,
            rows,
            operand,
            self.zeros(rows) if addend is None else addend,
            half_bits=half_bits,
            multipliers=self.rng.integers(1, 256, rows),
            exponents=np.full(rows, -16),
            levels=self.rng.integers(-128, 128, (4, 16)) if levels is None else levels,
            strands=self.rng.integers(0, 256, (rows, size, 4)),
        )

    def rope(self, source, group, frequencies, sine=SINE):
        given = {"pairs": len(frequencies), "frequencies": np.asarray(frequencies), "curve": sine}
        return self.map(Opcode.ROPE, source, group=group, **given)

    def attend(self, *given, heads=1, window=0, factor=1 << 23, bytes=0):
        settings = {"heads": heads, "window": window, "factor": factor, "bytes": bytes}
        return self.map(Opcode.ATTEND, *given, **settings)

    def stage(self, role):
        return Stage(role, self.data())


def table(rows, multipliers=1, exponents=0):
    """Token i is rows[i] * multipliers[i] * 2^exponents[i], as Q24."""
    count, d = len(rows), StageDraft(len(rows[0]), 24)
    scales = {
        "multipliers": np.resize(multipliers, count),
        "exponents": np.resize(exponents, count),
    }
    scales["exponents"] -= 24
    planes = to_planes(np.asarray(rows), 16)
    d.push(
        Opcode.PROJECT, count, d.operand(0, "8"), d.zeros(count), bits=16, planes=planes, **scales
    )
    return d.stage(Role.TABLE)


def shown(name, d, rows, multipliers, exponents, context):
    """A model whose logits are the last value of `d`, and whose tokens are the rows of `table`.

    `d` is the head; or the entry if it has a past, which a head cannot.
    """
    last, attends = len(d.operations) - 1, any(op.code in WITH_A_PAST for op in d.operations)
    vocabulary = max(len(rows), d.width(last))
    if d.width(last) < vocabulary and not attends:
        d.picked(last, np.arange(vocabulary) % d.width(last))
    other = StageDraft(d.width(last if attends else 0))
    other.picked(0, np.arange(vocabulary if attends else other.width(0)) % other.width(0))
    entry, head = (d, other) if attends else (other, d)
    embedding = table(np.resize(rows, (vocabulary, d.width(0))), multipliers, exponents)
    stages = [embedding, entry.stage(Role.ENTRY), head.stage(Role.HEAD)]
    return ModelCase(name, encode_model(stages, vocabulary, context, {}))


def each_row(name, d, rows, multipliers=1, exponents=0):
    return shown(name, d, rows, multipliers, exponents, len(rows)).run(range(len(rows))).text


def noise(rows, width, seed=0):
    return np.random.default_rng(seed).integers(-(2**15), 2**15, (rows, width))


def model_operations():
    yield comment("rms_norm: zeros, equal channels, ties of the mean and the squares, all sizes.")
    rows = [[0] * 6, [9] * 6, [1, 0, 0, -1, 0, 0], [8191, 1, -3, 4097, -2, 6], [32767, 1, 2] * 2]
    rows = [*rows, [32767, 32766, 32767, -32768, -32767, -32767], *noise(4, 6)]
    scales = [1, 1, 1, 1, 4, 255, 255, 1, 201, 255], [0, 20, 0, 0, 0, 9, 23, -10, 3, 0]
    for group, centred, root in [(6, 0, 1), (6, 1, 1), (3, 1, 53054), (2, 0, ONE), (1, 1, 3)]:
        d = StageDraft(6)
        d.standardised(0, group, centred, root)
        yield each_row(f"rms_norm-{group}-{centred}-{root}", d, rows, *scales)
    d = StageDraft(6)
    wide = d.spread(d.q32(0, 29), 130)
    d.picked(d.standardised(wide, 65, 1), [0, 15, 16, 63, 64, 65, 128, 129])
    yield each_row("rms_norm-wide", d, rows, *scales)

    yield comment("hadamard: padding, ties of the gain, sums that are trimmed, and held channels.")
    few, sizes = [[1, 3, -1, -3, 5, 0], *noise(3, 6)], ([1, 255, 255, 3], [0, 0, 23, 9])
    for name, given in {
        "ties": {"gains": 1, "shifts": (1, 0)},
        "held": {"gains": [2**31 - 1, -(2**31), 1, 0, 7, ONE + 1], "shifts": (0, 0), "bits": 55},
        "centred": {"gains": 2**30 + 65, "centres": WILD[0, :6], "shifts": (30, 30), "bits": 54},
        "small": {"gains": -(2**31), "centres": [1, 0, 0, -1, 0, 2], "shifts": (60, 0), "bits": 0},
    }.items():
        d = StageDraft(6)
        d.picked(d.rotated(0, **given), [0, 1, 2, 3, 4, 5, 6, 7, 8, 31, 63])
        yield each_row(f"hadamard-{name}", d, few, *sizes)
    for width, levels in (129, 6), (130, 7), (260, 9):
        d = StageDraft(6)
        wide = d.picked(0, np.arange(width) % 6)
        mixed = d.rotated(wide, d.rng.integers(-ONE, ONE, width), levels=levels, bits=46)
        d.picked(mixed, [0, 21, 42, 63, 64, 85, 127, 128, 170, d.width(mixed) - 1])
        yield each_row(f"hadamard-{width}-{levels}", d, few, *sizes)

    yield comment("quantise, seen through an identity: where steps rise, ties, and escapes.")
    peaks = [5, 0, 127, -128, 254, 255, 32385, -32386, 32512, 32513, 32767, -32768, 16384, 32767]
    rows = [[peak, 1, -3, peak // 3] for peak in peaks] + [[32767, 16383, -127, 1]] * 2
    scales = [1] * 13 + [255, 2, 255], [0] * 12 + [1, 0, 0, 23]
    for bits, escape in (8, NO_ESCAPE), (8, 15), (16, NO_ESCAPE):
        d = StageDraft(4)
        d.product(d.quantised(d.times(0), bits, escape), np.eye(4), 2, 0, multipliers=np.ones(4))
        yield each_row(f"quantise-{bits}{escape:+}", d, rows, *scales)

    yield comment("activate: the ends of pieces and of the curve, both signs, and held results.")
    rows = [[0, 1, -1, 3, -3, 2], *[[1023, 1024, -1024, 16383, 16384, -16385]] * 3, *noise(4, 6)]
    scales = [1, 1, 1, 1, 255, 131, 255, 255], [0, 10, 14, 20, 0, 5, 11, 23]
    for shift, gate, both in (24, GATE, 0), (24, GATE, 1), (20, WILD, 0), (30, WILD, 1):
        d = StageDraft(6)
        given = [d.times(0), d.turned(d.times(0))][: 1 + both]
        d.map(Opcode.ACTIVATE, *given, shift=shift, curve=gate)
        yield each_row(f"activate-{shift}-{1 + both}", d, rows, *scales)

    yield comment("position: the extreme values, at the extreme shifts.")
    for shift in 0, 30:
        d, values = StageDraft(1), np.array([[0, -32768, 32767], [1, -1, 2], [3, 4, 5]])
        d.push(Opcode.POSITION, 3, rows=3, shift=shift, values=values)
        yield each_row(f"position-{shift}", d, [[0]] * 3)

    yield comment("rope: quarter turns, angles that wrap, channels left alone, and a held sine.")
    for name, group, frequencies, sine in [
        ("whole", 6, [1 << 30, 2**32 - 1, 683565276], SINE),
        ("part", 3, [(1 << 28) - 1], SINE),
        ("held", 2, [2654435769], WILD),
    ]:
        d = StageDraft(6)
        d.rope(d.times(0), group, frequencies, sine)
        yield each_row(f"rope-{name}", d, noise(9, 6), [1, 255, 77], [-12, 0, 9, 23])


def model_weights():
    yield comment("project: each weight width below 8, at depths that are multiples of 32.")
    for bits in range(2, 8):
        d, total = StageDraft(6, 40, seed=bits), None
        for depth, *operand in (96, 8, NO_ESCAPE), (32, 8, 30), (64, 16, NO_ESCAPE):
            weights = d.weights(7, depth, bits)
            weights[:2] = [[-1 << bits - 1], [(1 << bits - 1) - 1]]
            wide = d.quantised(d.picked(d.times(0), np.arange(depth) % 6), *operand)
            total = d.product(wide, weights, bits, -bits - 8, total)
        rows = [*noise(5, 6), [32767] * 6, [-32767] * 6]
        case = shown(f"weights-{bits}", d, rows, 255, [0, 2, 9], 32)
        yield case.run(np.arange(17) % 7).text


def trellis():
    yield comment("project_trellis: each rate, in whole and narrow panels, with escaped tokens.")
    rows = [*noise(5, 6), [32767] * 6, [-32767] * 6]
    for half_bits in HALF_BITS:
        d = StageDraft(6, 40, seed=half_bits)
        wide = d.picked(d.times(0), np.arange(128) % 6)
        panels = d.coded(d.quantised(wide, 8, 30), 67, half_bits)
        total = d.picked(panels, [0, 9, 22, 39, 52, 63, 66])
        d.coded(d.quantised(d.picked(wide, range(64)), 16), 7, half_bits, total)
        case = shown(f"trellis-{half_bits}", d, rows, 255, [0, 2, 9], 32)
        yield case.run(np.arange(17) % 7).text

    yield comment("The extreme weights, a deep row, and an activation from `narrow`.")
    d, total = StageDraft(6, 40), None
    wide = d.picked(d.times(0), np.arange(320) % 6)
    for levels in np.full((4, 16), -32), np.full((4, 16), 32) - [[1], [0], [0], [0]], None:
        total = d.coded(d.quantised(wide), 7, 5, total, levels)
    d.coded(d.operand(wide, "8", gains=np.arange(320) % 3), 7, 9, total)
    yield shown("trellis-extremes", d, rows, 255, [0, 2, 9], 32).run(np.arange(17) % 7).text

    yield comment("A head in a trellis code, which is also the embedding.")
    for half_bits in 7, 11:
        entry, head = StageDraft(64, 40), StageDraft(64, 40, seed=half_bits)
        entry.times(0)
        head.coded(head.quantised(head.standardised(0)), 7, half_bits)
        data = encode_model([entry.stage(Role.ENTRY), head.stage(Role.HEAD)], 7, 8, {})
        yield ModelCase(f"trellis-tied-{half_bits}", data).run(range(7)).text


def attention():
    rng, rng_of_bytes = np.random.default_rng(0), np.random.default_rng(1)
    rows, scales = noise(8, 8), ([1, 255, 3, 90], [9, 2, 8, 3, 10])

    def case(name, size, heads=1, key_heads=1, context=200, **given):
        d = StageDraft(8, seed=size)
        parts = [d.spread(0, size * n, 3 * i) for i, n in enumerate((heads, key_heads, key_heads))]
        result = d.attend(*parts, heads=heads, **given)
        d.picked(result, np.linspace(0, size * heads - 1, 8).astype(int))
        return shown(name, d, rows, *scales, context)

    yield comment("attend: a second page of 64 tokens, with a saved stream; then windows.")
    yield case("pages", 2, 4, 2).run(rng.integers(8, size=67)).stream().text
    for window, length in (1, 5), (3, 9), (64, 67), (65, 132):
        yield case(f"window-{window}", 3, 2, window=window).run(rng.integers(8, size=length)).text

    yield comment("Heads of the widths at which a query loses a bit, and grouped queries.")
    for size, heads, key_heads in (1, 7, 1), (16, 2, 2), (17, 3, 1), (64, 2, 1), (65, 1, 1):
        yield case(f"head-{size}", size, heads, key_heads).run(rng.integers(8, size=9)).text

    yield comment("The ends of the factor, and of the context.")
    for factor in 1, 1 << 30:
        yield case(f"factor-{factor}", 4, 2, context=8, factor=factor).run(range(8)).text

    yield comment("Where exponents step up, ties, zeros, scores that are held, and huge values.")
    edges = [[4095, 1], [8191, -3], [1023, 0], [2047, -1], [0, 0], [-32768, 32767], [32767, 5]]
    d = StageDraft(2)
    d.attend(*[d.times(0)] * 3, factor=1 << 30)
    sizes = [1] * 5 + [255, 2], [0] * 5 + [23, 0]
    yield shown("edges", d, edges, *sizes, 16).run([4, 0, 1, 2, 3, 6, 5, 4, 5, 1]).stream().text
    d = StageDraft(2, exponent=-20)
    d.attend(d.times(0), d.times(0), d.times(0, 1 << 30, 8))
    yield shown("held", d, edges, 1, [-20, 9, 0, 20], 16).run([0, 2, 5, 3, 6, 1]).stream().text

    yield comment("With bytes: two pages, odd and wide heads, a window, and the same edges.")
    yield case("byte-pages", 3, 4, 2, bytes=1).run(rng_of_bytes.integers(8, size=67)).stream().text
    for size in 64, 65:
        own = case(f"byte-head-{size}", size, 2, window=4, factor=(1 << 25) - 3, bytes=1)
        yield own.run(rng_of_bytes.integers(8, size=9)).text
    d = StageDraft(2)
    d.attend(*[d.times(0)] * 3, factor=1 << 30, bytes=1)
    yield shown("byte-edges", d, edges, *sizes, 16).run([4, 0, 1, 2, 3, 6, 5, 4, 5]).stream().text

    yield comment("Long and flat, with the largest values: the weighted sums pass 2^32.")
    d = StageDraft(2)
    d.attend(d.zeros(2), d.zeros(2), d.times(0))
    flat = [[1023, -1023], [1023, -1022]]
    yield shown("flat", d, flat, 1, 12, 300).run(rng.integers(2, size=300)).text

    yield comment("Long, with one heavy key: the others' weights are 0 or 1, by turns.")
    d = StageDraft(2)
    d.attend(d.constants([ONE, 0]), d.times(0), d.times(0), factor=1 << 24)
    yield shown("faint", d, [[1650, 1], [0, 1000]], 41, 12, 100).run([0] + [1] * 99).text


def native_block(width, seed):
    d = StageDraft(width, 40, seed=seed)

    def operand(source, bits):
        gains = d.rng.integers(ONE // 16, ONE // 8, d.width(source))
        return d.quantised(d.rotated(source, gains, bits=32), bits, 28 if bits == 8 else NO_ESCAPE)

    normed = operand(d.standardised(0), 8)
    q, k = (d.rope(d.mapped(normed, n, 4), 4, [683565276, 6835653]) for n in (8, 4))
    mixed = d.attend(q, k, d.mapped(normed, 4, 8), heads=2)
    mixed = d.times(d.q32(mixed, 28))
    gated = d.map(Opcode.ACTIVATE, mixed, d.mapped(normed, 8, 2), shift=24, curve=GATE)
    d.mapped(d.quantised(gated, 16), width, 12)
    return d.stage(Role.BLOCK)


def mesh_block(width):
    d = StageDraft(width, 26, exponent=-1)  # so small an input that some residuals are held
    z = d.q32(d.mapped(d.operand(0, "8-escaping"), 2))
    memories = d.map(Opcode.LAG, z, tokens=3), d.map(Opcode.DECAY, z, shift=2)
    joined = d.push(Opcode.CONCATENATE, 6, *memories, d.map(Opcode.PREFIX_MEAN, z))
    d.mapped(d.operand(joined, "16"), width)
    return d.stage(Role.BLOCK)


def small_model(tied=False, mesh=False, context=80, width=6):
    """The stages of a whole transformer with 7 tokens, whose head is in two slices."""
    entry = StageDraft(width, 40)
    places = entry.push(Opcode.POSITION, 1, rows=context, shift=8, values=noise(context, 1))
    entry.map(Opcode.ADD, entry.times(0, 3 * ONE), entry.picked(places, [0] * width))
    stages = [] if tied else [table(noise(n, width, n), [131, 255], 1) for n in (2, 5)]
    stages += [entry.stage(Role.ENTRY), native_block(width, 1), *[mesh_block(width)] * mesh]
    for rows in 4, 3:
        head = StageDraft(width, 40, seed=rows)
        head.mapped(head.quantised(head.standardised(0, centred=1), 16), rows)
        stages.append(head.stage(Role.HEAD))
    return stages


def models():
    yield comment("Whole transformers. After a prompt, the tokens are those that were sampled.")
    for name, given, count in (
        ("tied", {"tied": True}, 20),
        ("untied", {}, 20),
        ("with-a-mesh", {"mesh": True}, 67),
    ):
        case = ModelCase(name, encode_model(small_model(**given), 7, 80, {}))
        case.write([0, 6, 3], count, temperature=1.5, top_k=6, top_p=0.98, seed=2**64 - 1)
        yield case.stream().text

    yield comment("Sampling: equal logits, near ones, far ones, and logits past 2^37.")
    rows = [[0] * 8, [1, 5, 5, -2, 5, 0, 4, 4], [-3, -2, -2, -9, -7, -2, -4, -5], *noise(3, 8)]
    rows += [[5, 25000, 30000, 7, 1, 0, 2, 3], [-30000, -24000, -25000, -32768] * 2]
    d = StageDraft(8)
    d.times(0, 3 << 29, 9)
    scales = [1, 1, 1, 1, 77, 1, 255, 255], [0, 6, 8, -5, -10, 0, 23, 23]
    case = shown("sampling", d, rows, *scales, 64).run([*range(8)] * 4)
    for settings in [
        (0,),
        (1, 0, 0, 1),
        (1 << 16, 0, 0, 2),
        (1 << 16, 1, 0, 3),
        (1 << 16, 2, 0, 4),
        (1 << 16, 0, 1, 5),
        (1 << 16, 0, 1 << 15, 6),
        (45875, 5, 58982, 1 << 63),
        (1 << 26, 2**32 - 1, 65535, 8),
        (2**32 - 1, 8, 1 << 16, 9),
    ]:
        case.sample(*settings)
    yield case.text


if __name__ == "__main__":
    for group in model_operations, model_weights, trellis, attention, models:
        name = group.__name__.replace("_", "-")
        Path(sys.argv[1], f"{name}.txt").write_text("".join(group()))
