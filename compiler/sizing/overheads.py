"""The bytes of a model's file that are not the weights' bits. Each figure is an upper bound."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...runtime.format.artifact import ALIGNMENT, OPERATION
from ...runtime.format.model_file import STAGE, Role, Stage
from ..graph.block_lowering import KeySmoothing
from ..graph.ops import Array
from ..model.architecture import AFFINE_MAPS, ROUTER, Attention, Parts, expert_parts
from ..model.lowering import Lowering
from ..model.native import SLICE_ROWS, NativeModel
from ..model.packing import Packer
from ..model.plan import EMBEDDING, HEAD, ROUTER_BITS, Map
from ..quantise.affine import QuantisedAffine
from ..quantise.codebook import QuantisedMatrix
from ..quantise.hadamard import Rotation, padded_width

AN_OPERATION = OPERATION.size + ALIGNMENT
BIAS, STEP, INDEX = 4, 2, 2
"""The bytes of each of these, for one row."""
LEVELS = 64
"""Those of a trellis code's table, which each projection has."""
PROBES_RECORD, A_LINE_OF_RECORD = 1024, 48


@dataclass(frozen=True)
class Overheads:
    shapes: dict[Map, tuple[int, int]]
    """The shape of each matrix, once it is rotated. An expert's matrix counts as one row."""
    fixed: int
    slice: int
    """The bytes that each slice of the vocabulary adds."""
    firsts: Collection[Map] = ()
    """The maps in which the first token has a bias of its own."""
    blocks: Sequence[int] = ()
    """Each block's part of `fixed`."""
    gathered: Collection[str] = ()
    """The maps whose outputs are split, and so are gathered even if they come in one piece."""

    @classmethod
    def of(cls, packer: Packer, record: dict[str, Any]) -> "Overheads":
        """Measured by lowering one stage of each kind. `record` is what the file will also hold."""
        native, lowering, a = packer.native, Lowering(packer.native), packer.native.architecture
        kinds = [*map(native.form, range(native.depth))]
        measured = {
            kind: _measured(native, (at := kinds.index(kind)), native.block(at))
            for kind in set(kinds)
        }
        blocks = [measured[kind][0] for kind in kinds]
        shapes = {
            Map(name, index): shape
            for index, kind in enumerate(kinds)
            for name, shape in measured[kind][1].items()
        }
        tables = [HEAD] if native.tied else [EMBEDDING, HEAD]
        rows = {EMBEDDING: a.embedding_width, HEAD: a.width}
        shapes |= {which: (a.vocabulary, padded_width(rows[which])) for which in tables}
        a_row, embedded = (np.zeros((1, rows[which]), np.float32) for which in (HEAD, EMBEDDING))
        head = max(
            len(lowering.head(a_row, _blank(a_row))),
            len(lowering.table(embedded, _blank(embedded))),
        )
        entry = lowering.entry(_blank(embedded).rotation)
        front = len(packer.pack([Stage(Role.ENTRY, entry)], record)) + PROBES_RECORD
        fixed = front + sum(blocks) + len(tables) * a.vocabulary * (BIAS + STEP)
        fixed += 3 * a.vocabulary * BIAS * bool(a.logit_limit)
        a_slice = head + STAGE.size + 2 * ALIGNMENT + LEVELS + A_LINE_OF_RECORD
        return cls(shapes, fixed, a_slice, (), blocks, ("qkv", "up") if a.gated else ("qkv",))

    def change(self, native: NativeModel, blocks: range, parts: Parts) -> "Overheads":
        """For one stage with these parts in the place of some blocks. Its `fixed` is the growth."""
        size, own = _measured(native, blocks[0], parts)
        shapes = {Map(name, blocks[0]): shape for name, shape in own.items()}
        gain = size + 2 * A_LINE_OF_RECORD - sum(self.blocks[index] for index in blocks)
        changed = replace(self, shapes=shapes, fixed=gain)
        return changed.with_firsts([which for which in shapes if which.name == "decoder"])

    @property
    def weights(self) -> int:
        return sum(rows * width for rows, width in self.shapes.values())

    def with_firsts(self, firsts: Collection[Map]) -> "Overheads":
        """These maps have a second bias, for the first token."""
        added = sum(BIAS * self.shapes[which][0] + 2 * AN_OPERATION for which in firsts)
        return replace(self, fixed=self.fixed + added, firsts={*self.firsts, *firsts})

    def of_pieces(self, which: Map, count: int) -> int:
        """The bytes added to a block's matrix whose rows have so many different widths."""
        if which.of_experts:
            return count * A_LINE_OF_RECORD
        each = (5 if which in self.firsts else 3) * AN_OPERATION + LEVELS + A_LINE_OF_RECORD
        gathering = 0 if which.name in self.gathered else INDEX * self.shapes[which][0]
        return 0 if count == 1 else count * each + gathering

    def uniform(self, bits: float) -> int:
        """The size with so many bits throughout, whichever maps give the first token a bias."""
        in_blocks = [which for which in self.shapes if which.block is not None]
        whole = self.with_firsts([which for which in in_blocks if not which.of_experts])
        tables = [rows for which, (rows, _) in self.shapes.items() if which.block is None]
        planes = round(bits * (self.weights // 8))
        planes += sum(self.of_pieces(which, 1) for which in in_blocks)
        return whole.fixed + planes + self.slice * sum(-(-n // SLICE_ROWS) for n in tables)


def _measured(
    native: NativeModel, index: int, parts: Parts
) -> tuple[int, dict[str, tuple[int, int]]]:
    """A block's bytes but for its planes, and the shapes of its matrices."""
    maps = {name: _blank(parts[name].weight) for name in AFFINE_MAPS if name in parts}
    own, smoothing = native.architecture.attention[index], None
    if isinstance(own, Attention):
        keys, queries = np.ones(own.key_heads * own.head_width), np.ones(own.widths[0])
        smoothing = KeySmoothing(keys, keys, queries)
    size, shapes = _without_planes(Lowering(native).block(index, parts, maps, smoothing), maps)
    if ROUTER in shapes:
        size += math.prod(shapes.pop(ROUTER)) * ROUTER_BITS // 8
        first, count = expert_parts(parts, 0), len(native.experts(index))
        maps = {name: _blank(part.weight) for name, part in first.items()}
        of_one, matrices = _without_planes(Lowering(native).expert(first, maps), maps)
        size += count * of_one
        shapes |= {name: (count, math.prod(shape)) for name, shape in matrices.items()}
    return size, shapes


def _without_planes(
    program: bytes, maps: dict[str, QuantisedAffine]
) -> tuple[int, dict[str, tuple[int, int]]]:
    shapes = {name: own.matrix.integers.shape for name, own in maps.items()}
    planes = sum(rows * width // 8 for rows, width in shapes.values())
    lines = len(shapes) * (ALIGNMENT + LEVELS + A_LINE_OF_RECORD)
    return len(program) + STAGE.size + lines - planes, shapes


def _blank(weight: Array) -> QuantisedAffine:
    """A map of this shape, whose weights are one plane of zeros."""
    rows, columns = weight.shape
    integers = np.zeros((rows, padded_width(columns)), np.int16)
    steps = np.ones(rows), np.zeros(rows, np.int32)
    matrix = QuantisedMatrix(integers, np.full(rows, 1), *steps, np.zeros(integers.shape, np.uint8))
    rotation = Rotation(np.zeros(columns), np.ones(columns))
    return QuantisedAffine(rotation, matrix, np.zeros(rows, np.float32))
