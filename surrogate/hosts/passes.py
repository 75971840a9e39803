"""Running any of a model's blocks on any states, for one batch of passages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...compiler.graph.ops import Array
from .mlps import watching_mlp
from .structure import Window, states_of

if TYPE_CHECKING:
    from .interface import Host


@dataclass(frozen=True)
class BlockCall:
    """The arguments that the model's own forward pass gave to one block."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Capture:
    x: Array
    y: Array
    mlp: Array | None
    """What the MLP of the block before the window added to the residual, if asked for."""


class Pass:
    """One batch of passages, ready to go through any blocks from any states."""

    def __init__(self, host: "Host", calls: list[BlockCall]) -> None:
        self.host, self._calls = host, calls
        self.embedded = host.as_states(calls[0].args[0])
        """The input of block 0."""

    def run(self, states: Array, start: int = 0, stop: int | None = None) -> Array:
        """Take the input of block `start` to the input of block `stop`, or to the final states."""
        host = self.host
        with host.computing(states):
            states = host.as_residual(states)
            for index in range(host.depth)[start:stop]:
                block, call = host.blocks[index], self._calls[index]
                states = states_of(host.run_block(block, states, *call.args[1:], **call.kwargs))
            return host.as_states(states)

    def run_with_mlp(self, states: Array, start: int, stop: int) -> tuple[Array, Array]:
        """`run`, and what the MLP of block `stop - 1` added."""
        with watching_mlp(self.host, stop - 1) as added:
            states = self.run(states, start, stop)
        return states, added().reshape(states.shape)

    def capture(self, window: Window, mlp: bool = False) -> Capture:
        """The native input and output of a window."""
        self.host.check_window(window)
        first, last = window
        if mlp:
            x, added = self.run_with_mlp(self.embedded, 0, first)
        else:
            x, added = self.run(self.embedded, 0, first), None
        return Capture(x, self.run(x, first, last + 1), added)

    def replaced(
        self, states: Array, start: int, replacements: Mapping[Window, Callable[[Array], Array]]
    ) -> Array:
        """The final states from the input of block `start`, with a function for each window."""
        for first, last in sorted(replacements):
            states = replacements[first, last](self.run(states, start, first))
            start = last + 1
        return self.run(states, start)
