"""Finding a model's blocks from its structure, with no list of model names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ...runtime.errors import HdccError

Window = tuple[int, int]
"""A first and a last block, from 0, inclusive."""
Values = NDArray[Any]
"""States or logits, [tokens, width], in the model's own type."""
Tap = Callable[[Values, Values, int], Values | None]
"""Gets a block's input and output, and how many of their first rows are padding. It may return
another output."""

CONTEXT_SETTINGS = ("max_position_embeddings", "n_positions", "max_seq_len")


@dataclass(frozen=True)
class Stack:
    owner: Any
    """The module whose forward pass loops over the blocks."""
    path: str
    """The list's dotted name, which starts the name of every block's weights."""
    blocks: Any
    """The model's own list: assigning to an item changes the model."""


def likeliest_stack(model: Any, stacks: Sequence[Stack]) -> Stack:
    if not stacks:
        raise HdccError(f"{type(model).__name__} has no single list of decoder blocks")
    return stacks[0]


def states_of(output: Any) -> Any:
    """The hidden states in what a block returned."""
    return output[0] if isinstance(output, tuple) else output
