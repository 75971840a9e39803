"""The draft mesh, written once against `BlockOps`, and its size.

It reads a hidden state and the embeddings of two tokens, and has gated layers as a transformer's
MLP does. From their result, one map predicts the next hidden state, and another the logits.
"""

from typing import NamedTuple, Self

from ...compiler.graph.block_ops import SILU, BlockOps
from ...compiler.graph.ops import Value
from ...compiler.model.architecture import Parts
from ...compiler.quantise.hadamard import padded_width

LAYERS = 2
EPSILON = 1e-6
RANKS = range(640, 0, -64)
"""A wider mesh would take longer to train, and learn no more from so little text."""
FEWEST_BITS = 5
MOST_TOKENS = 6144
BYTES_A_ROW, BYTES_A_COLUMN, OTHER_BYTES = 6, 8, 8192
"""What a program holds besides its weights."""


class Shape(NamedTuple):
    width: int
    """The model's."""
    rank: int
    neurons: int
    components: int
    """How many principal components of a hidden state, or of a token's embedding, it reads."""
    tokens: int
    """The most that the short list holds."""

    @classmethod
    def within(cls, size: float, width: int) -> Self:
        """The largest that fits in so many bytes, or else the smallest."""
        for rank in (min(rank, width) for rank in RANKS):
            neurons, components = padded_width(rank * 3 // 2), min(rank + 128, width)
            shape = cls(width, rank, neurons, components, min(12 * rank, MOST_TOKENS))
            if shape.size(FEWEST_BITS) <= size:
                break
        return shape

    def size(self, bits: int) -> int:
        """At least the bytes that it adds to a file."""
        width, rank, neurons, components, tokens = self
        maps = [(components, width), (rank, components), (rank, 2 * width)]
        maps += [(2 * neurons, rank), (rank, neurons)] * LAYERS + [(width + tokens + 1, rank)]
        weights = sum(rows * padded_width(columns) for rows, columns in maps)
        rest = sum(BYTES_A_ROW * rows + BYTES_A_COLUMN * columns for rows, columns in maps)
        return weights * bits // 8 + rest + 4 * tokens + OTHER_BYTES


def encoded(ops: BlockOps, parts: Parts, state: Value, tokens: Value) -> Value:
    return ops.add(affine(ops, parts, "state", state), affine(ops, parts, "tokens", tokens))


def refined(ops: BlockOps, parts: Parts, z: Value) -> Value:
    """What the maps to the next state and to the logits read."""
    rank, neurons = parts["down 0"].weight.shape
    for layer in range(LAYERS):
        up = affine(ops, parts, f"up {layer}", normed(ops, z, rank))
        gate, value = ops.channels(up, 0, neurons), ops.channels(up, neurons, 2 * neurons)
        z = ops.add(z, affine(ops, parts, f"down {layer}", ops.activate(gate, SILU, value)))
    return normed(ops, z, rank)


def affine(ops: BlockOps, parts: Parts, name: str, x: Value) -> Value:
    return ops.affine(name, x, *parts[name])


def normed(ops: BlockOps, x: Value, width: int) -> Value:
    return ops.rms_norm(x, width, EPSILON, False)
