"""Looking inside a block's MLP, whose parts are found by their usual names."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...compiler.graph.ops import Array
from .interface import Host

MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
NEURON_INPUTS = (
    "gate_proj up_proj",
    "w1 w3",
    "gate_up_proj",
    "up_proj",
    "c_fc",
    "fc1",
    "dense_h_to_4h",
)
"""The layers of an MLP that feed its activation, and what that multiplies."""


def has_neurons(host: Host, index: int) -> bool:
    return bool(_neuron_inputs(host, index)[1])


@contextmanager
def watching_neurons(host: Host, index: int) -> Iterator[Callable[[], list[Array]]]:
    """Gives a function that returns what last entered the activation of block `index`'s MLP,
    [n, neurons]; and if the MLP is gated, what that multiplied.
    """
    mlp, names = _neuron_inputs(host, index)
    outputs: dict[str, list[Any]] = {name: [] for name in names}

    def taken() -> list[Array]:
        found = [host.as_states(each.pop()) for each in outputs.values()]
        if names == ["gate_up_proj"]:
            half = found[0].shape[-1] // 2
            found = [found[0][..., :half], found[0][..., half:]]
        return [rows.reshape(-1, rows.shape[-1]) for rows in found]

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(host.watching(mlp, name, outputs[name]))
        yield taken


def _neuron_inputs(host: Host, index: int) -> tuple[Any, list[str]]:
    block = host.blocks[index]
    for owner in [*(getattr(block, name, None) for name in MLP_NAMES), block]:
        for names in map(str.split, NEURON_INPUTS):
            if all(callable(getattr(owner, name, None)) for name in names):
                return owner, names
    return block, []
