"""Finding a model's blocks from its structure, with no list of model names."""

from dataclasses import dataclass
from typing import Any

from ...runtime.errors import HdccError
from .frameworks import framework_of

Window = tuple[int, int]
"""A first and a last block, from 0, inclusive."""


@dataclass(frozen=True)
class Stack:
    owner: Any
    """The module whose forward pass loops over the blocks."""
    path: str
    """The list's dotted name, which starts the name of every block's weights."""
    blocks: Any
    """The model's own list: assigning to an item changes the model."""


def find_stack(model: Any) -> Stack:
    if not (stacks := framework_of(model).stacks(model)):
        raise HdccError(f"{type(model).__name__} has no single list of decoder blocks")
    return stacks[0]


def context_of(model: Any) -> int | None:
    """The most tokens that the model was made for, if it says."""
    names = ("max_position_embeddings", "n_positions", "max_seq_len")
    context: int | None = framework_of(model).setting(model, *names)
    return context


def states_of(output: Any) -> Any:
    """The hidden states in what a block returned."""
    return output[0] if isinstance(output, tuple) else output
