"""Running any of a model's blocks on any states, for one batch of passages."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...compiler.graph.ops import Array
from .structure import states_of

if TYPE_CHECKING:
    from .interface import Host


@dataclass(frozen=True)
class BlockCall:
    """The arguments that the model's own forward pass gave to one block."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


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
