"""Seeded random programs and inputs, for testing an engine against the literal one."""

from typing import Any

import numpy as np
from hdcc.runtime import Program, load
from hdcc.runtime.errors import ArtifactError
from hdcc.runtime.format.artifact import Artifact, encode
from hdcc.runtime.format.ir import MUTED, NO_ESCAPE, Opcode, Operation, Type, to_planes
from hdcc.runtime.rows import FLOAT32, Rows

WIDTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 128, 129, 200)
_STATEFUL = (Opcode.LAG, Opcode.PREFIX_MEAN, Opcode.DECAY)


def random_program(
    seed: int, width: int | None = None, steps: int = 14, also: tuple[Opcode, ...] = ()
) -> bytes:
    """An artifact that the loader accepts, with operations and tables drawn at random.

    The operations are those of the format's first version, and any of `also`.
    """
    builder, codes = Builder(seed, width), [*map(Opcode, range(Opcode.PROJECT + 1)), *also]
    for _ in range(steps):
        builder.attempt(codes[builder.rng.integers(1, len(codes))])
    return builder.finish()


def random_inputs(program: Program, tokens: int, seed: int) -> Rows:
    """Tokens of very different sizes, some with a huge channel, ties or zeros of either sign."""
    rng, bits = np.random.default_rng(seed), program.artifact.input_bits
    sizes = np.where(rng.random(tokens) < 0.7, 24, rng.integers(-4, bits, tokens))
    u = np.ldexp(rng.uniform(-1, 1, (tokens, program.width)), sizes[:, None])
    u[rng.random(u.shape) < 0.002] = 2.0**bits
    u[rng.random(u.shape) < 0.05] *= 0
    coarse = rng.random(tokens) < 0.3
    step = np.ldexp(1.0, sizes[coarse, None] - 8)
    u[coarse] = np.trunc(u[coarse] / step) * step
    return np.ldexp(u, program.artifact.exponent - 24).astype(FLOAT32)


class Builder:
    """A program, grown by `push` or by operations drawn at random. Methods give the new index."""

    def __init__(self, seed: int, width: int | None = None) -> None:
        self.rng = np.random.default_rng(seed)
        self.operations = [Operation(Opcode.INPUT, width or self.pick(WIDTHS), (), {}, {})]
        self.header = self.pick((-60, -9, 0, 7, 60)), self.pick((24, 30, 36, 40, 46))
        """The exponent and `input_bits`."""

    def pick(self, options: Any) -> int:
        return int(options[self.rng.integers(len(options))])

    def push(self, code: Opcode, width: int, *arguments: int, **fields: Any) -> int:
        parameters = {key: n for key, n in fields.items() if isinstance(n, int)}
        tables = {key: table for key, table in fields.items() if key not in parameters}
        self.operations.append(Operation(code, width, arguments, parameters, tables))
        return len(self.operations) - 1

    def value(self, width: int | None = None) -> int:
        """An earlier value, more often a recent one; gathered to `width` if that is given."""
        usable = [
            i
            for i, op in enumerate(self.operations)
            if op.description.result is not Type.ACTIVATION
        ]
        index = self.pick(usable[-3:] if self.rng.random() < 0.5 else usable)
        return index if width in (None, self.width(index)) else self.gather(index, width or 1)

    def width(self, index: int) -> int:
        return self.operations[index].width

    def gather(self, source: int, width: int) -> int:
        spare = self.width(source) - width
        if spare >= 0 and self.rng.random() < 0.5:
            indices = np.arange(width) + self.pick(range(spare + 1))
        else:
            indices = self.rng.integers(0, self.width(source), width)
        return self.push(Opcode.GATHER, width, source, indices=indices)

    def constant(self, width: int) -> int:
        size = 1 << self.pick((1, 20, 26, 31))
        values = self.rng.integers(-size, size, width)
        return self.push(Opcode.CONSTANT, width, shift=self.pick((0, 0, 3, 12)), values=values)

    def clip(self, source: int) -> int:
        return self.push(
            Opcode.CLIP, self.width(source), source, bits=self.pick((0, 3, 28, 28, 29))
        )

    def narrow(self, source: int) -> int:
        width, bits = self.width(source), self.pick((8, 8, 16))
        muted = self.rng.random(width) < 0.05
        centred = self.rng.random() < 0.7
        return self.push(
            Opcode.NARROW,
            width,
            source,
            bits=bits,
            centre_shift=self.pick((0, 6, 10, 20)),
            escape=self.pick((NO_ESCAPE, 0, 19, 24)) if bits == 8 else NO_ESCAPE,
            centres=self.rng.integers(-(2**15), 2**15, width) * ~muted * centred,
            gains=np.where(muted, MUTED, self.rng.integers(0, self.pick((1, 3, 16)), width)),
        )

    def project(self, width: int) -> int:
        operands = [i for i, op in enumerate(self.operations) if op.code is Opcode.NARROW]
        reuse = operands and self.rng.random() < 0.3
        operand = self.pick(operands) if reuse else self.narrow(self.value())
        bits = self.pick((2, 3, 4, 4, 5, 7, 8, 8, 8, 9, 12, 16))
        top, shape = 1 << (bits - 1), (width, self.width(operand))
        extreme = self.rng.random() < 0.3
        weights = (
            self.rng.choice([-top, top - 1], shape)
            if extreme
            else self.rng.integers(-top, top, shape)
        )
        addend = self.constant(width)
        if self.rng.random() < 0.4:
            addend = self.push(
                Opcode(self.pick((Opcode.ADD, Opcode.FIRST))), width, self.value(width), addend
            )
        return self.push(
            Opcode.PROJECT,
            width,
            operand,
            addend,
            bits=bits,
            multipliers=self.rng.integers(0, 256, width),
            exponents=self.rng.integers(-6, 0, width) - bits - self.pick((6, 8, 20, 75)),
            planes=to_planes(weights, bits),
        )

    def delta_rule(self, code: Opcode) -> int:
        """The shares are often of 0 to 1, and are otherwise any values."""
        key_heads, key_width = self.pick((1, 2, 3)), self.pick((1, 2, 5, 16, 33, 128, 256))
        heads, width = key_heads * self.pick((1, 2, 3)), self.pick((1, 3, 16, 20, 64, 70, 128))
        given = [self.value(n) for n in (*[key_heads * key_width] * 2, heads * width)]
        for bits in self.pick((4, 16, 23, 0)), self.pick((12, 24, 24, 0)):
            shares = self.value(heads)
            if bits:
                values = self.rng.integers(0, 1 << bits, heads)
                least = self.push(Opcode.CONSTANT, heads, shift=0, values=values)
                more = self.push(Opcode.CLIP, heads, shares, bits=bits - 2)
                shares = self.push(Opcode.ADD, heads, least, more)
            given.append(shares)
        shape = {"heads": heads, "key_heads": key_heads, "key_width": key_width}
        root = self.pick((1, 1483, 1 << 24))
        return self.push(code, heads * width, *given, **shape, epsilon_root=root)

    def draw(self, code: Opcode) -> None:
        a = self.value()
        width = self.width(a)
        if code is Opcode.CONSTANT:
            self.constant(self.pick(WIDTHS))
        elif code is Opcode.GATHER:
            self.gather(a, self.pick(WIDTHS))
        elif code is Opcode.CONCATENATE:
            parts = [a] + [self.value() for _ in range(self.pick((0, 1, 2, 7)))]
            self.push(code, sum(map(self.width, parts)), *parts)
        elif code is Opcode.CLIP:
            self.clip(a)
        elif code in _STATEFUL:
            length = self.pick((1, 2, 4, 24))
            self.push(code, width, self.clip(a), tokens=length, shift=length)
        elif code in (Opcode.DELTA_RULE, Opcode.STATE_SPACE):
            self.delta_rule(code)
        elif code is Opcode.NORMALISE:
            self.push(code, width, a, self.pick((0, self.value())))
        elif code in (Opcode.NARROW, Opcode.PROJECT):
            self.project(self.pick(WIDTHS))
        elif code is Opcode.RELU or (code is Opcode.FIRST and self.rng.random() < 0.5):
            self.push(code, width, a)
        else:
            self.push(code, width, a, self.value(width))

    def data(self) -> bytes:
        return encode(Artifact(self.operations, *self.header))

    def attempt(self, code: Opcode | None) -> bool:
        """Draw an operation, or with None a last projection; undo it if the loader refuses."""
        before = len(self.operations)
        if code is None:
            self.project(self.width(0))
        else:
            self.draw(code)
        self.gather(len(self.operations) - 1, self.width(0))
        try:
            load(self.data())
        except ArtifactError:
            del self.operations[before:]
            return False
        self.operations.pop()
        return True

    def finish(self) -> bytes:
        if not (self.rng.random() < 0.6 and self.attempt(None)):
            self.gather(self.value(), self.width(0))
        return self.data()
