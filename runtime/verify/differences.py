"""Differential testing: the fast engine, on every kernel set, against the literal one."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..fast.native import kernel_sets
from ..format.ir import Integers, Opcode
from ..loading import load_mesh
from ..program import Program
from ..rows import FLOAT32, FLOAT_NAMES, Rows, as_rows, input_limit, to_q24
from ..stream import Stream

CHUNK_TOKENS = 256
KNOWN_ANSWER_TOKENS = 8


@dataclass(frozen=True)
class Difference:
    where: str
    token: int
    channel: int
    expected: int
    found: int

    def __str__(self) -> str:
        return (
            f"{self.where}, token {self.token}, channel {self.channel}: "
            f"{self.found}, where the literal engine has {self.expected}"
        )


def first_difference(where: str, expected: Rows, found: Rows, start: int = 0) -> Difference | None:
    """The first entry at which two tables of integers differ; row 0 is token `start`."""
    if np.array_equal(expected, found):
        return None
    token, channel = map(int, np.argwhere(expected != found)[0])
    pair = int(expected[token, channel]), int(found[token, channel])
    return Difference(where, start + token, channel, *pair)


class Verifier:
    """Holds one artifact in the literal engine, and in the fast one once for each kernel set."""

    def __init__(self, data: bytes, isas: Sequence[str] | None = None) -> None:
        self.literal = load_mesh(data, "literal")
        self.fast = [load_mesh(data, isa=isa) for isa in isas or kernel_sets()]

    def check(self, x: Rows) -> Difference | None:
        """Run one sequence, of floats or Q24, everywhere; compare every output and state bit."""
        streams = [program.stream() for program in (self.literal, *self.fast)]
        run = Stream.q24 if x.dtype.kind == "i" else Stream.__call__
        for start in range(0, len(x), CHUNK_TOKENS):
            chunk, before = x[start : start + CHUNK_TOKENS], streams[0].copy()
            expected = _bits(run(streams[0], chunk))
            for program, stream in zip(self.fast, streams[1:], strict=True):
                found = _bits(run(stream, chunk))
                difference = first_difference(
                    f"{program.isa}: the output's bits", expected, found, start
                ) or first_difference(
                    f"{program.isa}: the state's words",
                    np.frombuffer(streams[0].memory, np.int32)[None],
                    np.frombuffer(stream.memory, np.int32)[None],
                    start + len(chunk) - 1,
                )
                if difference:
                    return self._first_operation(program, before, chunk) or difference
        return None

    def _first_operation(self, fast: Program, before: Stream, x: Rows) -> Difference | None:
        u = x if x.dtype.kind == "i" else to_q24(x.astype(FLOAT32), fast.artifact.exponent)
        streams = before.copy(), before.copy()
        expected = self.literal.engine.values(streams[0].state, u)
        found = fast.engine.values(streams[1].state, u)
        for index, op in enumerate(fast.artifact.operations):
            where = f"{fast.isa}: operation {index} ({op.name})"
            if difference := first_difference(
                where, expected[index], found[index], before.position
            ):
                return difference
        return None


def _bits(y: Rows) -> Rows:
    return y if y.dtype.kind == "i" else y.view(f"u{y.itemsize}")


def compare_outputs(program: Program, x: Rows, y: Rows, source: str) -> str | None:
    """Where someone's outputs `y` first differ from the literal engine's, in the type of `y`."""
    q24 = x.dtype.kind == "i"
    kinds = ("int64",) if q24 else FLOAT_NAMES
    if y.dtype.name not in kinds or y.size != x.size or y.shape[-1:] != x.shape[-1:]:
        raise InputError(
            f"{source} holds {y.dtype.name} {list(y.shape)}; "
            f"expected {' or '.join(kinds)} {list(x.shape)}"
        )
    literal, found = (
        load_mesh(program.data, "literal"),
        as_rows(y, program.width, q24).reshape(x.shape),
    )
    expected = (literal.q24 if q24 else literal)(x, np.empty_like(found))
    return describe_difference(expected, found, source)


def describe_difference(expected: Rows, found: Rows, source: str) -> str | None:
    differs, q24 = _bits(expected) != _bits(found), found.dtype.kind == "i"
    if not differs.any():
        return None
    place = np.unravel_index(differs.argmax(), found.shape)
    axes = zip(("sequence", "token", "channel")[-found.ndim :], place, strict=True)
    theirs, ours = (
        f"{rows[place]!s}" + ("" if q24 else f" ({_bits(rows)[place]:#x})")
        for rows in (found, expected)
    )
    return (
        f"{source}, {', '.join(f'{axis} {index}' for axis, index in axes)}: {theirs}, where the "
        f"literal engine has {ours}; {differs.sum():,} of {differs.size:,} values differ"
    )


def known_answer(program: Program) -> str:
    """SHA-256 of the program's Q24 outputs on inputs that depend on its width alone."""
    noise = hashlib.shake_128(b"hdcc").digest(4 * KNOWN_ANSWER_TOKENS * program.width)
    words = np.frombuffer(noise, "<i4").reshape(KNOWN_ANSWER_TOKENS, -1)
    u: Integers = words >> (7 + np.arange(KNOWN_ANSWER_TOKENS)[:, None])
    return hashlib.sha256(program.q24(u).astype("<i8").tobytes()).hexdigest()


def worst_cases(program: Program) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Named sequences at the edges of the arithmetic. They are the same on every machine."""
    width, unit = program.width, program.scale / 2**24
    limit = input_limit(program.artifact, np.empty(0, FLOAT32))
    noise = np.frombuffer(hashlib.shake_128(b"worst").digest(2 * 24 * width), "<i2")
    spread = noise.reshape(24, width) / 2**15
    sizes = np.ldexp(unit, np.linspace(0, program.artifact.input_bits, 24).astype(int))[:, None]
    ones, alternating = np.ones(width), (-1.0) ** np.arange(width)
    signs = _weight_signs(program)
    tiny = np.array([0, 1 << 31, 1, 1 << 31 | 1, 0x7FFFFF, 0x800000], np.uint32).view(FLOAT32)

    cases = {
        "the input limit": limit * np.array([ones, -ones, alternating, -alternating, ones, ones]),
        "the weights' signs": np.concatenate([signs * limit, signs * -program.scale]),
        "zeros and subnormals": np.repeat(tiny[:, None], width, axis=1),
        "ties": (np.floor(spread * 128) + 0.5) * np.minimum(sizes, limit / 256),
        "every magnitude": spread * sizes,
        "one huge channel": np.where(
            np.arange(width) == np.linspace(0, width - 1, 8).astype(int)[:, None],
            sizes[-8:],
            spread[:8] * program.scale / 16,
        ),
    }
    for name, rows in cases.items():
        yield name, rows.astype(FLOAT32)


def _weight_signs(program: Program) -> Rows:
    """Inputs that drive the first sums to their extremes: the signs of some rows of weights."""
    operations = program.artifact.operations
    for op in operations:
        if op.code is Opcode.PROJECT and operations[op.arguments[0]].arguments == (0,):
            top = op.tables["planes"][:4, -1]
            return 1.0 - 2 * np.unpackbits(top, axis=1, count=program.width, bitorder="little")
    return np.ones((1, program.width))
