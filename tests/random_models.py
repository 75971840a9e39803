"""Seeded random whole models, whose stages use the operations of native blocks at their edges."""

import numpy as np
from hdcc.runtime import ArtifactError, load
from hdcc.runtime.format.artifact import Artifact, encode
from hdcc.runtime.format.draft import DraftMesh
from hdcc.runtime.format.ir import NO_ESCAPE, Opcode, to_planes
from hdcc.runtime.format.model_file import Role, Stage, encode_model
from hdcc.runtime.format.trellis import HALF_BITS

from .random_programs import WIDTHS, Builder, random_program

OF_BLOCKS = [code for code in Opcode if code > Opcode.PROJECT]


class StageBuilder(Builder):
    def __init__(self, seed, width, context):
        super().__init__(seed, width)
        self.header, self.context = (self.pick((0, 0, -3, 5)), self.pick((30, 46))), context
        self.experts = []

    def q64(self, width=None):
        """An earlier value as q64, sometimes made far larger or smaller."""
        a = self.value(width)
        sizes = self.rng.integers(1, 1 << self.pick((12, 24, 25, 25, 27, 30)), self.width(a))
        return self.push(Opcode.BIND, self.width(a), a, self.table(sizes))

    def table(self, values):
        return self.push(Opcode.CONSTANT, len(values), shift=0, values=values)

    def curve(self):
        return self.rng.integers(-1, 1 << self.pick((22, 24, 27)), (4, 16)) * [[1], [-1], [1], [-1]]

    def divisor(self, width, least=1):
        return self.pick([n for n in range(least, width + 1) if width % n == 0])

    def matrix(self, source, rows, bits=None, half_bits=None):
        wide = self.pick((8, 8, 16))
        escape = self.pick((NO_ESCAPE, 0, 26, 62)) if wide == 8 else NO_ESCAPE
        columns, bits = self.width(source), bits or self.pick((2, 4, 5, 7, 8, 8, 12, 16))
        if half_bits:
            code, bits = Opcode.PROJECT_TRELLIS, 8
            weights = {"half_bits": half_bits, "levels": self.rng.integers(-128, 128, (4, 16))}
            weights["strands"] = self.rng.integers(0, 256, (rows, columns // 64 * half_bits, 4))
        else:
            integers = self.rng.integers(-1 << bits - 1, 1 << bits - 1, (rows, columns))
            code, weights = Opcode.PROJECT, {"bits": bits, "planes": to_planes(integers, bits)}
        return self.push(
            code,
            rows,
            self.push(Opcode.QUANTISE, columns, source, bits=wide, escape=escape),
            self.table(self.rng.integers(-(1 << 20), 1 << 20, rows)),
            multipliers=self.rng.integers(0, 256, rows),
            exponents=self.rng.integers(-2, 1, rows) - bits - 7 - columns.bit_length() // 2,
            **weights,
        )

    def draw(self, code):
        a, pick = self.q64(), self.pick
        width = self.width(a)
        if code is Opcode.RMS_NORM:
            a, root = pick((a, 0, self.clip(a))), pick((1, 53054, 1 << 24))
            group = self.divisor(width := self.width(a))
            self.push(code, width, a, group=group, centred=pick((0, 1)), epsilon_root=root)
        elif code is Opcode.HADAMARD:
            a, levels = pick((a, 0, self.clip(a))), pick((6, 6, 7, 8))
            gains, centres = self.rng.integers(-(2**31), 2**31, (2, self.width(a)))
            shifts = {"gain_shift": pick((28, 34, 60)), "centre_shift": pick((0, 0, 9))}
            width, bits = -(-self.width(a) >> levels) << levels, pick((22, 40))
            self.push(
                code,
                width,
                a,
                levels=levels,
                bits=bits,
                gains=gains,
                centres=centres >> 8,
                **shifts,
            )
        elif code is Opcode.QUANTISE:
            self.matrix(a, pick(WIDTHS))
        elif code is Opcode.PROJECT_TRELLIS:
            self.matrix(self.q64(pick((64, 192, 576))), pick(WIDTHS), half_bits=pick(HALF_BITS))
        elif code is Opcode.ACTIVATE:
            given = [a, self.q64(width)][: pick((1, 2))]
            self.push(code, width, *given, shift=pick((20, 23, 24, 30)), curve=self.curve())
        elif code is Opcode.POSITION:
            values = self.rng.integers(-(2**15), 2**15, (self.context, pick((1, 3, 17))))
            self.push(code, values.shape[1], rows=self.context, shift=pick((0, 9)), values=values)
        elif code is Opcode.ROPE:
            group = pick((2, 6, 34, 64))
            a, pairs = self.q64(group * pick((1, 3))), pick((1, group // 2))
            tables = {"curve": self.curve(), "frequencies": self.rng.integers(0, 2**32, pairs)}
            self.push(code, self.width(a), a, group=group, pairs=pairs, **tables)
        elif code is Opcode.ATTEND:
            size, key_heads = pick((1, 3, 8, 33, 64, 80)), pick((1, 2))
            heads, window = key_heads * pick((1, 2, 3, 7)), pick((0, 0, 1, 5, 70))
            given = [self.q64(size * count) for count in (heads, key_heads, key_heads)]
            given += [self.q64(heads)] if pick((0, 0, 1)) else []
            factor = pick((1, 1 << 18, 1 << 22, 1 << 30))
            settings = {"heads": heads, "window": window, "factor": factor, "bytes": pick((0, 1))}
            self.push(code, size * heads, *given, **settings)
        elif code is Opcode.CONVOLVE:
            taps, size = pick((2, 4, 4, 16)), 1 << pick((3, 24, 31))
            weights = self.rng.integers(-size, size, (taps, width))
            self.push(code, width, a, taps=taps, shift=pick((0, 0, 5)), weights=weights)
        elif code is Opcode.SPLINE:
            sides = {"below": self.curve(), "above": self.curve()}
            self.push(code, width, a, shift=pick((20, 23, 24, 30)), **sides)
        elif code is Opcode.ROUTE:
            self.route(pick((1, 2, 5, 17, 130)))
        elif code is Opcode.EXPERTS:
            self.mixture(pick((1, 3, 6)))
        else:
            super().draw(code)

    def route(self, count):
        """Scores that are gathered from few channels often tie."""
        scores = self.q64(count) if self.pick((0, 1)) else self.gather(self.q64(3), count)
        chosen = min(self.pick((1, 2, 8, 64)), count)
        return self.push(Opcode.ROUTE, count, scores, chosen=chosen, among_all=self.pick((0, 1)))

    def mixture(self, count):
        width, first = self.width(0), len(self.experts)
        normed = self.push(
            Opcode.RMS_NORM, width, self.q64(width), group=width, centred=0, epsilon_root=9
        )
        for _ in range(count):
            expert = StageBuilder(self.pick(range(1 << 30)), width, 1)
            expert.header = 24, 46
            x = expert.push(Opcode.RMS_NORM, width, 0, group=width, centred=0, epsilon_root=9)
            expert.matrix(expert.matrix(x, self.pick(WIDTHS)), width)
            self.experts.append(expert.stage(Role.EXPERT))
        self.push(Opcode.EXPERTS, width, normed, self.route(count), first=first)

    def stage(self, role):
        return Stage(role, encode(Artifact(self.operations, *self.header)))

    def summed(self, values, width):
        """One value that depends on all of them."""
        total = self.table(np.zeros(width))
        for value in values:
            spread = np.arange(width) * self.width(value) // width
            total = self.push(
                Opcode.ADD, width, total, self.push(Opcode.GATHER, width, value, indices=spread)
            )
        return total


def matrix_stages(role, seed, width, rows, context):
    for index, count in enumerate(rows):
        b = StageBuilder(seed + index, width, context)
        b.header = 0, 40
        b.matrix(b.push(Opcode.RMS_NORM, width, 0, group=width, centred=0, epsilon_root=9), count)
        yield b.stage(role)


def _model(seed, codes, width, context, mesh):
    rows = (5, 19)
    entry, block = StageBuilder(seed, width, context), StageBuilder(seed + 1, width, context)
    entry.header = 0, 40
    entry.push(Opcode.BIND, width, 0, entry.table(np.full(width, 1 << 26)))
    results = []
    for code in codes:
        block.draw(code)
        results.append(len(block.operations) - 1)
    block.summed(results, width)
    stages = [entry.stage(Role.ENTRY), block.stage(Role.BLOCK)]
    stages += [Stage(Role.BLOCK, random_program(seed, width, 6))] * mesh
    if seed % 3:
        tables = matrix_stages(Role.TABLE, seed + 2, width, rows, context)
        head = StageBuilder(seed, width, context)  # It shows the residual, every bit of it.
        head.header = 0, 46
        head.push(Opcode.GATHER, sum(rows), 0, indices=np.arange(sum(rows)) * width // sum(rows))
        stages = [*tables, *stages, head.stage(Role.HEAD)]
    else:
        stages += matrix_stages(Role.HEAD, seed + 2, width, rows, context)
    return encode_model(stages + block.experts, sum(rows), context, {})


def random_model(seed, codes=None, width=None, context=200, mesh=False):
    """A model that the loader accepts. Its one block has these operations, by default any four."""
    rng = np.random.default_rng(seed)
    codes = codes or [OF_BLOCKS[n] for n in rng.integers(len(OF_BLOCKS), size=4)]
    width = width or int(rng.choice([5, 16, 24, 70]))
    for attempt in range(seed, seed + 30_000, 300):
        try:
            return load(_model(attempt, codes, width, context, mesh), threads=1).data
        except ArtifactError as error:
            assert "overflow" in str(error) or "more than the file" in str(error), error
    raise AssertionError("no drawn model passed the proof")


def random_draft(seed, width, tokens):
    """An untrained draft mesh for a model of this width, with `tokens` as its short list."""
    b = StageBuilder(seed, 3 * width, 1)
    b.header = 0, 40
    normed = b.push(Opcode.RMS_NORM, 3 * width, 0, group=width, centred=0, epsilon_root=9)
    b.matrix(normed, width + len(tokens) + 1)
    return DraftMesh(np.asarray(tokens, np.uint32), b.stage(Role.HEAD).data)


def with_random_draft(data, seed=0):
    """The model's file with such a draft, whose short list leaves out every fourth token."""
    model = load(data, threads=1)
    tokens = [token for token in range(min(model.vocabulary, 4096)) if token % 4 != 3]
    return data + random_draft(seed, model.width, tokens).encode(model.file.digest)
