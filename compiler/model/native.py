"""The floating model of a checkpoint, with any meshes in their windows.

It holds one block, or one slice of the head, at a time.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ...runtime.heap import reusing_memory
from ..graph.block_arrays import BlockArrays
from ..graph.ops import Singles
from ..graph.products import bands, product
from ..mesh.placement import PROBE_TOKENS, Placement, fingerprint_from
from ..names import public_name
from ..progress import track
from . import decoder
from .adapter_config import read_adapter_config
from .adapters import Adapted, Layout
from .architecture import AFFINE_MAPS, EXPERT_MAPS, ROUTER, Attention, Part, Parts
from .checkpoint import Checkpoint, open_checkpoint
from .config import read_config
from .families import UNREAD
from .families.mixtures import MLX_MODULE
from .families.stored import Block, Family, Reader, shapes_of
from .hub import commit_of
from .mlx import Quantisation
from .tensors import Tensors

Ids = NDArray[np.int64]

SLICE_ROWS, VALUES_AT_ONCE = 8192, 1 << 24
OF_OWN_KEYS = "k_proj", "v_proj", "k_norm"
"""A checkpoint may hold these for a block that reads an earlier one's keys and values."""


def compilable_checkpoint(
    model: PathLike, revision: str | None = None, adapter: PathLike | None = None
) -> Checkpoint:
    """No weights are fetched for a model whose settings are refused."""

    def check(checkpoint: Checkpoint) -> None:
        read_config(checkpoint.folder)
        if checkpoint.adapter:
            read_adapter_config(checkpoint.adapter)

    return open_checkpoint(model, revision, adapter, check)


class NativeModel:
    def __init__(self, checkpoint: Checkpoint | PathLike) -> None:
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = open_checkpoint(checkpoint)
        self.checkpoint = checkpoint
        self.kind, written, quantisation, self.passed_over = read_config(checkpoint.folder)
        unread = UNREAD.get(self.kind, {})
        self.base = Tensors(checkpoint.weights, unread, quantisation)
        """The checkpoint's tensors, with no adapter."""
        family, as_in_mlx = _as_saved(written, self.base)
        self._family = family
        self.needs_mlx = as_in_mlx or isinstance(quantisation, Quantisation)
        """Whether it is in a form of MLX's own, which transformers cannot read."""
        self.architecture = family.architecture
        self.depth = len(self.architecture.attention)
        self.placements: Sequence[Placement] = ()

        self.tensors: Tensors | Adapted = self.base
        """The checkpoint's tensors, with any adapter merged."""
        names = [f"{name}.weight" for name in (family.embedding, family.head)]
        present = [name for name in names if name in self.base.shapes]
        self._embedding, self._head = present * 2 if family.tied and len(present) == 1 else names
        if checkpoint.adapter:
            self.check_tensors()
            self.tensors = Adapted(self.base, checkpoint.adapter, self._layout(), unread)
            self._embedding, self._head = names
            resized = self.tensors.shapes[self._embedding][0]
            self.architecture = replace(self.architecture, vocabulary=resized)

    def _layout(self) -> Layout:
        family, transposed = self._family, set()
        for stored, prefix in map(family.stored, range(self.depth)):
            parts = (part for part in stored.values() if part.layout == "transposed")
            transposed |= {prefix + name for part in parts for name in part.shapes}
        tables = family.outer["positions"].shapes if "positions" in family.outer else ()
        renamed = f"{family.in_mlx.get('prefix', family.prefix)}.", f"{family.prefix}."
        embeddings, tied = [family.embedding, *tables], self._is_tied()
        return Layout(family.embedding, family.head, tied, embeddings, transposed, renamed)

    @property
    def source(self) -> dict[str, Any]:
        """For the record: which checkpoint this is, and what is left out of it."""
        found: dict[str, Any] = {
            "revision": self.checkpoint.revision,
            "checksum": self.checksum,
            "left_out": sorted(self.tensors.left_out),
            "checkpoint_bits": sorted({own.bits for own in self.base.packed.values()}),
        }
        if adapter := self.checkpoint.adapter:
            found["adapter"] = {
                "name": public_name(str(adapter)),
                "revision": commit_of(adapter),
                "base": public_name(self.checkpoint.name),
            }
        return {key: value for key, value in found.items() if value}

    @cached_property
    def checksum(self) -> str:
        """Tells two fine-tunes apart, however each is stored. It covers every weight."""
        digest, shapes = hashlib.sha256(), self.base.shapes
        repeated = f"{self._family.head}.weight" if self.tied else None
        for name in sorted(shapes.keys() - {repeated}):
            together = max(VALUES_AT_ONCE // max(math.prod(shapes[name][1:]), 1), 1)
            for rows in bands(shapes[name][0], together) if shapes[name] else ():
                # Summing each row's bits first is many times faster than hashing them.
                bits = self.base.read(name, rows).view(np.uint32)
                digest.update(bits.sum(-1, np.uint32).tobytes())
        if isinstance(self.tensors, Adapted):
            digest.update(self.tensors.checksum().encode())
        return digest.hexdigest()[:16]

    def check_tensors(self) -> None:
        """Every tensor that is needed is there, in its shape, and there is no other."""
        a, found = self.architecture, self.tensors.shapes
        needed = shapes_of(self._family.outer, "")
        needed |= dict.fromkeys((self._embedding, self._head), (a.vocabulary, a.width))
        if side := self._family.side_embedding:
            needed[f"{side}.weight"] = a.vocabulary, a.embedding_width - a.width
        known, steps = dict(needed), self.steps()
        for index in range(self.depth):
            block, prefix = self._family.stored(index)
            known |= (own := shapes_of(block, prefix))
            needed |= own if index in steps else {}
            if isinstance(mixer := a.attention[index], Attention) and mixer.makes == "q":
                unused = (f"{prefix}self_attn.{name}.weight" for name in OF_OWN_KEYS)
                known |= {name: found[name] for name in unused if name in found}
        for name in [*needed, *found]:
            if name not in found:
                raise HdccError(f"the checkpoint lacks the tensor {name}")
            if name not in known:
                raise HdccError(
                    f"the checkpoint has the tensor {name}, which {self.kind} does not use"
                )
            if found[name] != known[name]:
                raise HdccError(
                    f"the tensor {name} has shape {list(found[name])}, "
                    f"and the settings give {list(known[name])}"
                )

    @cached_property
    def tied(self) -> bool:
        """As in transformers, a head that is stored and differs from the embedding is used.

        The embedding also needs a table of its own if it is wider, or if the logits are limited.
        """
        a = self.architecture
        return self._is_tied() and not a.block_inputs and not a.logit_limit

    def _is_tied(self) -> bool:
        if self._embedding == self._head:
            return True
        shape, other = map(self.tensors.shapes.get, (self._embedding, self._head))
        return (
            self._family.tied
            and shape == other == (self.architecture.vocabulary, self.architecture.width)
            and all(
                np.array_equal(self.tensors.read(self._embedding, rows), self.head(rows))
                for rows in self.slices
            )
        )

    @property
    def slices(self) -> list[slice]:
        """The ranges of tokens in which the embedding and the head are read."""
        return bands(self.architecture.vocabulary, SLICE_ROWS)

    def embedding(self, rows: slice, chosen: Ids | slice = slice(None)) -> Singles:
        """Each block's own input depends on the token alone, so it is worked out here."""
        a, x = self.architecture, self.tensors.read(self._embedding, rows)[chosen]
        if not (side := self._family.side_embedding):
            return x
        projected = product(x, self.outer["side_projection"].weight.T)
        inputs = decoder.normed(BlockArrays(), a, self.outer["side_norm"], projected, self.depth)
        inputs += self.tensors.read(f"{side}.weight", rows)[chosen] * math.sqrt(a.block_inputs)
        return np.hstack([x * math.sqrt(a.width), inputs / math.sqrt(2)])

    def head(self, rows: slice) -> Singles:
        return self.tensors.read(self._head, rows)

    @cached_property
    def outer(self) -> Parts:
        return _Parts(self.tensors.read, self._family.outer, "")

    def block(self, index: int) -> Parts:
        return _Parts(self.tensors.read, *self._family.stored(index))

    def maps(self, index: int) -> list[str]:
        """The names of a block's affine maps in their order, and then of any experts'."""
        return [name for name in AFFINE_MAPS + EXPERT_MAPS if name in self._family.blocks[index]]

    def experts(self, index: int) -> range:
        """The numbers of a block's experts."""
        mixture = self.architecture.mixture
        return range(mixture.experts if mixture and ROUTER in self._family.blocks[index] else 0)

    def form(self, index: int) -> str:
        """Blocks of one form are lowered to programs of one size."""
        mixer = [
            own if isinstance(own, int | str) else type(own)
            for own in self.architecture.attention[index]
        ]
        return repr((self._family.blocks[index], mixer))

    def steps(self) -> list[int | Placement]:
        """In order: the number of each native block, and each mesh in the place of its window.

        A skipped window has no step.
        """
        steps: dict[int, int | Placement] = {index: index for index in range(self.depth)}
        for mesh in self.placements:
            steps = {at: step for at, step in steps.items() if not mesh.first <= at <= mesh.last}
            if mesh.program is not None:
                steps[mesh.first] = mesh
        return [steps[at] for at in sorted(steps)]

    def enter(self, ids: Ids) -> Singles:
        """The first block's input, for ids [sequences, tokens]."""
        embedded = np.empty((*ids.shape, self.architecture.embedding_width), np.float32)
        for rows in self.slices:
            if (inside := (ids >= rows.start) & (ids < rows.stop)).any():
                embedded[inside] = self.embedding(rows, ids[inside] - rows.start)
        return self.enter_from(embedded)

    @cached_property
    def fingerprint(self) -> list[float]:
        ids = np.array([PROBE_TOKENS[: self.architecture.context]]) % self.architecture.vocabulary
        return fingerprint_from(self.enter(ids)[..., : self.architecture.width])

    def enter_from(self, embedded: Singles) -> Singles:
        return np.asarray(decoder.entry(BlockArrays(), self.architecture, self.outer, embedded))

    def apply(self, step: int | Placement, x: Singles, ops: BlockArrays, parts: Parts) -> Singles:
        """`parts` are those of the block, if the step is one."""
        if isinstance(step, Placement):
            return np.asarray(step.program(x))
        with np.errstate(all="ignore"):
            y = x + decoder.block(ops, self.architecture, step, parts, x)
            if not np.isfinite(y.sum()):
                raise HdccError(f"the floating model's values are not finite after block {step}")
        return np.asarray(y)

    def walk(
        self, title: str = "Running the floating model"
    ) -> Iterator[tuple[int | Placement, Parts]]:
        for step in track(self.steps(), title):
            yield step, self.block(step) if isinstance(step, int) else {}

    def leave(self, x: Singles) -> Singles:
        """The head's input, from the last block's output."""
        return np.asarray(decoder.head_input(BlockArrays(), self.architecture, self.outer, x))

    @reusing_memory()
    def last(self, ids: Ids, ops: BlockArrays | None = None) -> Singles:
        """The head's input."""
        x, ops = self.enter(ids), ops or BlockArrays()
        for step, parts in self.walk():
            x = self.apply(step, x, ops, parts)
        return self.leave(x)

    def logits_from(self, last: Singles, rough: bool = False) -> Singles:
        logits = np.empty((*last.shape[:-1], self.architecture.vocabulary), np.float32)
        for rows in self.slices:
            some = product(last.reshape(-1, last.shape[-1]), self.head(rows).T, rough)
            some = decoder.limited(BlockArrays(), self.architecture, some, some.shape[1])
            logits[..., rows] = some.reshape(*last.shape[:-1], -1)
        return logits

    def logits(self, ids: Ids) -> Singles:
        return self.logits_from(self.last(ids))


class _Parts(dict[str, Part]):
    """An expert's parts are read each time that they are asked for, and are not kept."""

    def __init__(self, read: Reader, stored: Block, prefix: str) -> None:
        super().__init__(
            {n: own.read(read, prefix) for n, own in stored.items() if not own.experts}
        )
        self._read, self._stored, self._prefix = read, stored, prefix

    def __missing__(self, key: str) -> Part:
        name, _, number = key.rpartition(" ")
        part = self._stored[name].read(self._read, self._prefix, int(number))
        if name == EXPERT_MAPS[1] and "expert_scales" in self:
            return Part(part.weight * self["expert_scales"].weight[int(number)])
        return part


def _as_saved(family: Family, tensors: Tensors) -> tuple[Family, bool]:
    """The family in the form that most of the tensors fit, and whether that is one of MLX's own.

    Where as many fit both, the files' metadata decides.
    """

    def fitting(form: tuple[Family, bool]) -> int:
        blocks = (shapes_of(*form[0].stored(i)) for i in range(len(family.blocks)))
        return sum(len(block.items() & tensors.shapes.items()) for block in blocks)

    forms = [(family, False), (replace(family, **family.in_mlx), True)][: 1 + bool(family.in_mlx)]
    forms = [
        (form.with_parts(parts), of_mlx or MLX_MODULE in repr(parts))
        for form, of_mlx in (forms[::-1] if tensors.saved_by_mlx else forms)
        for parts in ({}, *family.other_experts)
    ]
    return max(forms, key=fitting)
