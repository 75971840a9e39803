"""The floating model of a checkpoint, with any meshes in their windows.

It holds one block, or one slice of the head, at a time.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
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
from .checkpoint import Checkpoint, open_checkpoint
from .config import read_config
from .decoder import Part, Parts
from .families import UNREAD, Family, Stored
from .hub import commit_of
from .tensors import Tensors

Ids = NDArray[np.int64]

SLICE_ROWS = 8192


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
        self._family = family = _as_saved(written, self.base)
        self.needs_mlx = family is not written or bool(self.base.schemes)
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
        renamed = f"{family.in_mlx.get('blocks', family.blocks)}.", f"{family.blocks}."
        embeddings, tied = [family.embedding, *tables], self._is_tied()
        return Layout(family.embedding, family.head, tied, embeddings, transposed, renamed)

    @property
    def source(self) -> dict[str, Any]:
        """For the record: which checkpoint this is, and what is left out of it."""
        found: dict[str, Any] = {
            "revision": self.checkpoint.revision,
            "checksum": self.checksum,
            "left_out": sorted(self.tensors.left_out),
            "checkpoint_bits": sorted({scheme.bits for scheme in self.base.schemes.values()}),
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
            for rows in bands(shapes[name][0], SLICE_ROWS) if shapes[name] else ():
                # Summing each row's bits first is many times faster than hashing them.
                bits = self.base.read(name, rows).view(np.uint32)
                digest.update(bits.sum(-1, np.uint32).tobytes())
        if isinstance(self.tensors, Adapted):
            digest.update(self.tensors.checksum().encode())
        return digest.hexdigest()[:16]

    def check_tensors(self) -> None:
        """Every tensor that is needed is there, in its shape, and there is no other."""
        a, found = self.architecture, self.tensors.shapes
        needed = _shapes(self._family.outer, "")
        needed |= dict.fromkeys((self._embedding, self._head), (a.vocabulary, a.width))
        known = dict(needed)
        for index in range(self.depth):
            known |= (own := _shapes(*self._family.stored(index)))
            needed |= own if index in self.steps() else {}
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
        """As in transformers, a head that is stored and differs from the embedding is used."""
        return self._is_tied()

    def _is_tied(self) -> bool:
        if self._embedding == self._head:
            return True
        shape, other = map(self.tensors.shapes.get, (self._embedding, self._head))
        return (
            self._family.tied
            and shape == other == (self.architecture.vocabulary, self.architecture.width)
            and all(np.array_equal(self.embedding(rows), self.head(rows)) for rows in self.slices)
        )

    @property
    def slices(self) -> list[slice]:
        """The ranges of tokens in which the embedding and the head are read."""
        return bands(self.architecture.vocabulary, SLICE_ROWS)

    def embedding(self, rows: slice) -> Singles:
        return self.tensors.read(self._embedding, rows)

    def head(self, rows: slice) -> Singles:
        return self.tensors.read(self._head, rows)

    @cached_property
    def outer(self) -> Parts:
        return self._parts(self._family.outer, "")

    def block(self, index: int) -> Parts:
        return self._parts(*self._family.stored(index))

    def _parts(self, stored: Mapping[str, Stored], prefix: str) -> Parts:
        def stacked(part: Stored, kind: str) -> Singles:
            pieces = [self.tensors.read(f"{prefix}{name}{kind}") for name in part.shapes]
            if part.layout == "gated":
                both = pieces[0].reshape(self.architecture.heads, 2, -1).swapaxes(0, 1)
                queries, gates = both.reshape(2, -1, *pieces[0].shape[1:])
                pieces = [queries, *pieces[1:], gates]
            pieces = [p.T if part.layout == "transposed" else p for p in pieces]
            whole = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            if part.layout == "by head":
                by_head = whole.reshape(self.architecture.heads, 3, -1)
                whole = by_head.swapaxes(0, 1).reshape(whole.shape)
            return np.ascontiguousarray(whole)

        return {
            name: Part(stacked(part, part.suffix), stacked(part, ".bias") if part.bias else None)
            for name, part in stored.items()
        }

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
        embedded = np.empty((*ids.shape, self.architecture.width), np.float32)
        for rows in self.slices:
            if (inside := (ids >= rows.start) & (ids < rows.stop)).any():
                embedded[inside] = self.embedding(rows)[ids[inside] - rows.start]
        return self.enter_from(embedded)

    @cached_property
    def fingerprint(self) -> list[float]:
        ids = np.array([PROBE_TOKENS[: self.architecture.context]]) % self.architecture.vocabulary
        return fingerprint_from(self.enter(ids))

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
        return np.asarray(decoder.normed(BlockArrays(), self.architecture, self.outer["norm"], x))

    @reusing_memory()
    def last(self, ids: Ids) -> Singles:
        """The head's input."""
        x, ops = self.enter(ids), BlockArrays()
        for step, parts in self.walk():
            x = self.apply(step, x, ops, parts)
        return self.leave(x)

    def logits_from(self, last: Singles, rough: bool = False) -> Singles:
        logits = np.empty((*last.shape[:-1], self.architecture.vocabulary), np.float32)
        for rows in self.slices:
            some = product(last.reshape(-1, last.shape[-1]), self.head(rows).T, rough)
            logits[..., rows] = some.reshape(*last.shape[:-1], -1)
        return logits

    def logits(self, ids: Ids) -> Singles:
        return self.logits_from(self.last(ids))


def _as_saved(family: Family, tensors: Tensors) -> Family:
    """The family in transformers' form or in MLX's, whichever more of the tensors fit.

    Where as many fit both, the files' metadata decides.
    """

    def fitting(form: Family) -> int:
        blocks = (_shapes(*form.stored(i)) for i in range(len(form.architecture.attention)))
        return sum(len(block.items() & tensors.shapes.items()) for block in blocks)

    forms = [family, replace(family, **family.in_mlx) if family.in_mlx else family]
    return max(forms[::-1] if tensors.saved_by_mlx else forms, key=fitting)


def _shapes(stored: Mapping[str, Stored], prefix: str) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for part in stored.values():
        for name, shape in part.shapes.items():
            stored_shape = shape[::-1] if part.layout == "transposed" else shape
            shapes[f"{prefix}{name}{part.suffix}"] = stored_shape
            shapes |= {f"{prefix}{name}.bias": shape[:1]} if part.bias else {}
    return shapes
