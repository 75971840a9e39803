"""How a checkpoint holds a model's parts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ...graph.ops import Singles
from ..architecture import Architecture, Part

Shape = tuple[int, ...]
Reader = Callable[[str, slice | None], Singles]


class Stored(NamedTuple):
    """How a checkpoint holds one part."""

    shapes: Mapping[str, Shape]
    """By the names of its modules, whose weights are stacked in this order."""
    bias: bool = False
    layout: Literal["plain", "transposed", "interleaved", "by head", "gated"] = "plain"
    """"Interleaved" is transposed, with the rows of its two halves by turns. "By head" has each
    head's queries, keys and values together, and "gated" its queries and their gates."""
    suffix: str = ".weight"
    heads: int = 0
    factor: float = 1.0
    """The model multiplies its result by this."""
    experts: int = 0
    """If each of so many has one, `{}` in a name is its number, or else a first axis is."""

    @property
    def transposed(self) -> bool:
        return self.layout in ("transposed", "interleaved")

    @property
    def bias_suffix(self) -> str:
        return ".bias" if self.suffix else "_bias"

    def tensors(self, prefix: str) -> Iterator[tuple[str, Shape]]:
        for name, shape in self.shapes.items():
            apart = "{}" in name
            first = (self.experts,) if self.experts and not apart else ()
            for number in range(self.experts if apart else 1):
                own = prefix + name.format(number)
                yield own + self.suffix, first + (shape[::-1] if self.transposed else shape)
                if self.bias:
                    yield own + self.bias_suffix, first + shape[:1]

    def read(self, read: Reader, prefix: str, expert: int = 0) -> Part:
        def piece(name: str) -> Singles:
            if self.experts and "{}" not in name:
                return np.asarray(read(name, slice(expert, expert + 1))[0])
            return read(name.format(expert), None)

        def stacked(suffix: str) -> Singles:
            whole = self._joined([piece(prefix + name + suffix) for name in self.shapes])
            return np.ascontiguousarray(
                whole if self.factor == 1 else whole * np.float32(self.factor)
            )

        return Part(stacked(self.suffix), stacked(self.bias_suffix) if self.bias else None)

    def _joined(self, pieces: list[Singles]) -> Singles:
        if self.layout == "gated":
            both = pieces[0].reshape(self.heads, 2, -1).swapaxes(0, 1)
            queries, gates = both.reshape(2, -1, *pieces[0].shape[1:])
            pieces = [queries, *pieces[1:], gates]
        pieces = [piece.T if self.transposed else piece for piece in pieces]
        if self.layout == "interleaved":
            pieces = [pieces[0][::2], pieces[0][1::2]]
        whole = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        if self.layout == "by head":
            return whole.reshape(self.heads, 3, -1).swapaxes(0, 1).reshape(whole.shape)
        return whole


Block = Mapping[str, Stored]


def vector(name: str, size: int, **others: Any) -> Stored:
    return Stored({name: (size,)}, **others)


def shapes_of(block: Block, prefix: str) -> dict[str, Shape]:
    return dict(pair for part in block.values() for pair in part.tensors(prefix))


@dataclass(frozen=True)
class Family:
    architecture: Architecture
    blocks: Sequence[Block]
    outer: Block
    """The parts outside the blocks: the final `norm`, any learned `positions`, and the like."""
    tied: bool
    prefix: str = "layers"
    """What the names of a block's tensors begin with, before its number."""
    embedding: str = "embed_tokens"
    head: str = "lm_head"
    side_embedding: str | None = None
    """The table of each token's inputs for the blocks."""
    other_experts: Sequence[Block] = ()
    """Other ways in which a checkpoint may hold the router and the experts."""
    in_mlx: Mapping[str, Any] = field(default_factory=dict)
    """The fields that differ where MLX saved it."""

    def stored(self, index: int) -> tuple[Block, str]:
        """A block's parts, and what their names begin with."""
        return self.blocks[index], f"{self.prefix}.{index}."

    def with_parts(self, parts: Block) -> "Family":
        """With these in the place of any that a block has under the same names."""
        blocks = [{name: parts.get(name, own[name]) for name in own} for own in self.blocks]
        return replace(self, blocks=blocks)

    def scaled(self, factor: float, *names: str) -> "Family":
        """With the results of these parts multiplied by a factor."""

        def changed(block: Block) -> Block:
            return {
                n: own._replace(factor=factor) if n in names else own for n, own in block.items()
            }

        blocks, others = [*map(changed, self.blocks)], [*map(changed, self.other_experts)]
        return replace(self, blocks=blocks, outer=changed(self.outer), other_experts=others)
