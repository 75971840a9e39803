"""Programs of adjacent windows, handing Q24 straight to each other."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from .errors import HdccError, InputError
from .program import Program
from .rows import Q24, BadValue, Rows
from .stream import Runner, State


class Link(NamedTuple):
    program: Program
    state_at: int
    shift: int
    """Takes the Q24 of the program before to this one's scale."""


class Chain(Runner):
    """Called like a program. Only its two ends touch floats; Q24 ends use their own scales."""

    def __init__(self, programs: Sequence[Program]) -> None:
        widths = sorted({program.width for program in programs})
        if len(widths) != 1:
            raise HdccError(f"a chain needs programs of one width, not {widths}")
        self.programs = tuple(programs)
        self.width = widths[0]
        self.fresh_state = b"".join(program.fresh_state for program in programs)
        sizes = [len(program.fresh_state) for program in programs]
        exponents = [program.artifact.exponent for program in programs]
        shifts = [0, *(before - after for before, after in pairwise(exponents))]
        self.links = [*map(Link, programs, accumulate(sizes, initial=0), shifts)]

    def run_rows(self, states: Sequence[State], x: Rows, lengths: Sequence[int], y: Rows) -> None:
        for index, (program, at, shift) in enumerate(self.links):
            result = y if index == len(self.links) - 1 else np.empty(x.shape, Q24)
            try:
                program.engine.run_rows([state + at for state in states], x, lengths, result, shift)
            except BadValue as bad:
                if not index:
                    raise
                raise InputError(
                    f"program {index - 1} of the chain gives program {index} a value past its "
                    f"limit, at sequence {bad.sequence}, token {bad.token}, channel {bad.channel}"
                ) from None
            x = result

    def save_state(self, state: State) -> bytes:
        return b"".join(program.save_state(state + at) for program, at, _ in self.links)

    def restore_state(self, saved: bytes, state: State) -> None:
        for index, (program, at, _) in enumerate(self.links):
            size = program.saved_size if index < len(self.links) - 1 else len(saved)
            program.restore_state(saved[:size], state + at)
            saved = saved[size:]
