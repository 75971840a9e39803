"""The floating model of a checkpoint, with any meshes in their windows.

It holds one block, or one slice of the head, at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ...runtime.format.ir import MAX_WIDTH
from ...runtime.format.model_file import MAX_CONTEXT
from ..graph.block_arrays import BlockArrays
from ..mesh.placement import PROBE_TOKENS, Placement, fingerprint_from
from ..precision.rotation import Singles
from . import decoder
from .checkpoint import Settings, Tensors, find_checkpoint, read_json
from .decoder import Part, Parts
from .families import FAMILIES, WRAPPERS, Family, Stored

Ids = NDArray[np.int64]

SLICE_ROWS = 8192
MAX_BLOCKS, MAX_HEAD_WIDTH = 512, 1024


def read_family(folder: Path) -> tuple[str, Family]:
    """Its name, and the family as the settings have it. It refuses what cannot be compiled."""
    if not (folder / "config.json").is_file():
        raise HdccError(f"{folder} is not a checkpoint: it has no config.json")
    settings = Settings(read_json(folder / "config.json"))
    if (kind := settings.take("model_type", "")) not in FAMILIES:
        raise HdccError(
            f"hdcc cannot compile the family {kind or '(config.json names none)'}: "
            f"it compiles {', '.join(FAMILIES)}"
        )
    for key in "num_hidden_layers", "n_layer":
        if isinstance(depth := settings.given.get(key), int) and depth > MAX_BLOCKS:
            raise settings.refusal(key, f"the limit is {MAX_BLOCKS}")
    family = FAMILIES[kind](settings)
    settings.finish()
    _check_sizes(family.architecture)
    return kind, family


def compilable_checkpoint(model: PathLike) -> Path:
    """No weights are fetched for a model whose settings are refused."""
    read_family(find_checkpoint(model, ["config.json"]))
    return find_checkpoint(model)


class NativeModel:
    def __init__(self, folder: Path) -> None:
        self.kind, family = read_family(folder)
        self._family = family
        self.architecture = family.architecture
        self.depth = len(self.architecture.attention)
        self._tensors = Tensors(folder, WRAPPERS)
        self.placements: Sequence[Placement] = ()

        names = [f"{name}.weight" for name in (family.embedding, family.head)]
        present = [name for name in names if name in self._tensors.shapes]
        self._embedding, self._head = present * 2 if family.tied and len(present) == 1 else names

    def check_tensors(self) -> None:
        """Every tensor that is needed is there, in its shape, and there is no other."""
        a, found = self.architecture, self._tensors.shapes
        needed = _shapes(self._family.outer, "")
        needed |= dict.fromkeys((self._embedding, self._head), (a.vocabulary, a.width))
        known = dict(needed)
        for index in range(self.depth):
            known |= (own := _shapes(self._family.block, f"{self._family.blocks}.{index}."))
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
        return self._embedding == self._head or (
            self._family.tied
            and all(np.array_equal(self.embedding(rows), self.head(rows)) for rows in self.slices)
        )

    @property
    def slices(self) -> list[slice]:
        """Of the vocabulary."""
        size = self.architecture.vocabulary
        return [slice(at, min(at + SLICE_ROWS, size)) for at in range(0, size, SLICE_ROWS)]

    def embedding(self, rows: slice) -> Singles:
        return self._tensors.read(self._embedding, rows)

    def head(self, rows: slice) -> Singles:
        return self._tensors.read(self._head, rows)

    @cached_property
    def outer(self) -> Parts:
        return self._parts(self._family.outer, "")

    def block(self, index: int) -> Parts:
        return self._parts(self._family.block, f"{self._family.blocks}.{index}.")

    def _parts(self, stored: Mapping[str, Stored], prefix: str) -> Parts:
        def stacked(part: Stored, kind: str) -> Singles:
            pieces = [self._tensors.read(f"{prefix}{name}.{kind}") for name in part.shapes]
            whole = np.concatenate([p.T if part.layout == "transposed" else p for p in pieces])
            if part.layout == "by head":
                by_head = whole.reshape(self.architecture.heads, 3, -1)
                whole = by_head.swapaxes(0, 1).reshape(whole.shape)
            return np.ascontiguousarray(whole)

        return {
            name: Part(stacked(part, "weight"), stacked(part, "bias") if part.bias else None)
            for name, part in stored.items()
        }

    def steps(self) -> list[int | Placement]:
        """In order: the number of each native block, and each mesh in the place of its window."""
        steps: dict[int, int | Placement] = {index: index for index in range(self.depth)}
        for mesh in self.placements:
            steps = {at: step for at, step in steps.items() if not mesh.first < at <= mesh.last}
            steps[mesh.first] = mesh
        return list(steps.values())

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

    def walk(self) -> Iterator[tuple[int | Placement, Parts]]:
        return ((step, self.block(step) if isinstance(step, int) else {}) for step in self.steps())

    def leave(self, x: Singles) -> Singles:
        """The head's input, from the last block's output."""
        return np.asarray(decoder.normed(BlockArrays(), self.architecture, self.outer["norm"], x))

    def last(self, ids: Ids) -> Singles:
        """The head's input."""
        x, ops = self.enter(ids), BlockArrays()
        for step, parts in self.walk():
            x = self.apply(step, x, ops, parts)
        return self.leave(x)

    def logits_from(self, last: Singles) -> Singles:
        logits = np.empty((*last.shape[:-1], self.architecture.vocabulary), np.float32)
        for rows in self.slices:
            logits[..., rows] = BlockArrays().affine("head", last, self.head(rows), None)
        return logits

    def logits(self, ids: Ids) -> Singles:
        return self.logits_from(self.last(ids))


def _shapes(stored: Mapping[str, Stored], prefix: str) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for part in stored.values():
        for name, shape in part.shapes.items():
            shapes[f"{prefix}{name}.weight"] = shape[::-1] if part.layout == "transposed" else shape
            shapes |= {f"{prefix}{name}.bias": shape[:1]} if part.bias else {}
    return shapes


def _check_sizes(a: decoder.Architecture) -> None:
    widest = max(a.width, a.hidden * (1 + a.gated), (a.heads + 2 * a.key_heads) * a.head_width)
    for what, size, most in (
        ("the context", a.context, MAX_CONTEXT),
        ("the widest matrix's side", widest, MAX_WIDTH),
        ("the width of a head", a.head_width, MAX_HEAD_WIDTH),
        ("the norms' epsilon", a.epsilon, 1),
    ):
        if not 0 < size <= most:
            raise HdccError(f"{what} is {size:,}, and hdcc takes at most {most:,}")
    if a.heads % a.key_heads:
        raise HdccError(f"{a.heads} heads cannot share {a.key_heads} heads of keys evenly")
