"""What an operation is given when it runs, and what it can note for a trace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..format.ir import Axes, Integers, Operation, Type
from .arithmetic import Words, trimmed
from .planes import activation_planes

Tables = dict[str, Integers]
Expert = Callable[[int, Integers, int], Integers]
"""From an expert's number in the model, a token's row and its position, that expert's result."""


@dataclass(frozen=True)
class Signal:
    name: str
    axes: Axes
    """The axes of one token's array."""
    bits: int
    signed: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.axes.values())

    @property
    def size(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64))

    @property
    def dtype(self) -> np.dtype[np.integer]:
        size = next(size for size in (1, 2, 4, 8) if 8 * size >= self.bits)
        return np.dtype(f"<{'i' if self.signed else 'u'}{size}")


class Notes(NamedTuple):
    """Every signal of a run, in the order in which it was computed, as [token, ...]."""

    signals: list[tuple[Signal, Integers]]
    counts: bool

    def around(self, x: Words, y: Words) -> None:
        """Puts the float32 bit patterns of a program's input and output at the two ends."""
        for at, name, rows in (0, "input", x), (len(self.signals) + 1, "output", y):
            signal = Signal(f"{name}_float32", {"channel": rows.shape[1]}, 32, signed=False)
            self.signals.insert(at, (signal, rows.view(np.uint32).astype(np.int64)))


class QuantisedActivation(NamedTuple):
    """A quantised activation."""

    elements: Integers
    bits: Integers
    """The number of bits of each token's elements."""
    steps: Integers
    """What one unit of a token's elements stands for."""
    most_bits: int


@dataclass
class Step:
    """One operation on one chunk of a sequence."""

    index: int
    op: Operation
    type: Type
    tables: Tables
    u: Integers
    """The program's input."""
    position: int
    given: list[Integers]
    activations: dict[int, QuantisedActivation]
    """The quantised activations so far, by the index of their operation."""
    memory: Words
    history: NDArray[Any] | None
    """In a model, what the operation keeps of each token, with room for this chunk."""
    notes: Notes | None
    expert: Expert | None = None

    @property
    def positions(self) -> Integers:
        return self.position + np.arange(len(self.u))

    @property
    def notes_counts(self) -> bool:
        return self.notes is not None and self.notes.counts

    def in_own_type(self, rows: Integers) -> Integers:
        return trimmed(rows) if self.type is Type.Q64 else rows

    def note(
        self, part: str, words: Integers, axes: tuple[str, ...], bits: int, signed: bool = True
    ) -> None:
        if self.notes is not None:
            sizes = dict(zip(axes, words.shape[1:], strict=True))
            signal = Signal(signal_name(self.index, self.op, part), sizes, bits, signed)
            self.notes.signals.append((signal, words))

    def set_activation(self, activation: QuantisedActivation) -> None:
        self.activations[self.index] = activation
        if self.notes is None:
            return
        size = (self.op.width + 7) // 8
        planes = np.zeros((len(self.u), activation.most_bits, size), np.int64)
        for token, (elements, bits) in enumerate(
            zip(activation.elements, activation.bits, strict=True)
        ):
            planes[token, :bits] = activation_planes(elements, bits).view(np.uint8)[:, :size]
        self.note("value", activation.elements, ("channel",), activation.most_bits)
        self.note("planes", planes, ("plane", "byte"), 8, signed=False)


def signal_name(index: int, op: Operation, part: str) -> str:
    return f"{index:03}_{op.name}_{part}"
