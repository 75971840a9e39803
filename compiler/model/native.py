"""The floating model of a checkpoint, with any meshes in their windows.

It holds one block, or one slice of the head, at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ...runtime.format.ir import MAX_KEY_WIDTH, MAX_TAPS, MAX_WIDTH
from ...runtime.format.model_file import MAX_CONTEXT
from ..graph.block_arrays import BlockArrays
from ..graph.ops import Singles
from ..mesh.placement import PROBE_TOKENS, Placement, fingerprint_from
from ..progress import track
from . import decoder
from .checkpoint import SETTINGS, Checkpoint, Tensors, find_checkpoint, read_json
from .decoder import DeltaNet, Part, Parts
from .families import FAMILIES, MULTIMODAL, UNREAD, WRAPPERS, Family, Multimodal, Stored
from .mlx import Quantisation, read_quantisation
from .settings import Settings

Ids = NDArray[np.int64]

SLICE_ROWS = 8192
MAX_BLOCKS, MAX_HEAD_WIDTH = 512, 1024


def read_family(folder: Path) -> tuple[str, Family, Quantisation | None]:
    """Its name, and the family as the settings have it. It refuses what cannot be compiled."""
    if not (folder / "config.json").is_file():
        raise HdccError(f"{folder} is not a checkpoint: it has no config.json")
    settings = Settings(read_json(folder / "config.json"))
    if (kind := settings.take("model_type", "")) not in FAMILIES | MULTIMODAL:
        raise HdccError(
            f"hdcc cannot compile the family {kind or '(config.json names none)'}: "
            f"it compiles {', '.join(FAMILIES | MULTIMODAL)}"
        )
    quantisation = read_quantisation(settings)
    if kind in MULTIMODAL:
        kind, settings = MULTIMODAL[kind].family, _text_settings(settings, MULTIMODAL[kind])
    for key in "num_hidden_layers", "n_layer":
        if isinstance(depth := settings.given.get(key), int) and depth > MAX_BLOCKS:
            raise settings.refusal(key, f"the limit is {MAX_BLOCKS}")
    family = FAMILIES[kind](settings)
    settings.finish()
    _check_sizes(family.architecture)
    return kind, family, quantisation


def _text_settings(settings: Settings, whole: Multimodal) -> Settings:
    """MLX also takes a text model's own settings under the name of the multimodal one."""
    settings.ignore(*whole.unread)
    if (text := settings.take("text_config", None, dict)) is None:
        return settings
    tied = {"tie_word_embeddings": True} if settings.take("tie_word_embeddings", False) else {}
    settings.ignore(*(key for key, value in text.items() if settings.given.get(key) == value))
    settings.finish()
    return Settings({**whole.defaults, **text, **tied}, "text_config.")


def compilable_checkpoint(
    model: PathLike, revision: str | None = None, adapter: PathLike | None = None
) -> Checkpoint:
    """No weights are fetched for a model whose settings are refused."""
    if revision or adapter:
        raise HdccError("hdcc cannot take a revision or an adapter yet")
    read_family(find_checkpoint(model, SETTINGS))
    return Checkpoint(find_checkpoint(model))


class NativeModel:
    def __init__(self, checkpoint: Checkpoint | PathLike) -> None:
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = compilable_checkpoint(checkpoint)
        self.checkpoint, folder = checkpoint, checkpoint.folder
        self.kind, family, quantisation = read_family(folder)
        self._tensors = Tensors(folder, WRAPPERS, UNREAD.get(self.kind, {}), quantisation)
        saved = _as_saved(family, self._tensors)
        self.needs_mlx = saved is not family or bool(self._tensors.schemes)
        """Whether it is in a form of MLX's own, which transformers cannot read."""
        self._family = family = saved
        self.architecture = family.architecture
        self.depth = len(self.architecture.attention)
        self.placements: Sequence[Placement] = ()

        names = [f"{name}.weight" for name in (family.embedding, family.head)]
        present = [name for name in names if name in self._tensors.shapes]
        self._embedding, self._head = present * 2 if family.tied and len(present) == 1 else names

    @property
    def source(self) -> dict[str, Any]:
        """For the record: what is left out of the checkpoint, and any bits that MLX gave it."""
        bits = {scheme.bits for scheme in self._tensors.schemes.values()}
        found = {"left_out": sorted(self._tensors.left_out), "checkpoint_bits": sorted(bits)}
        return {key: value for key, value in found.items() if value}

    def check_tensors(self) -> None:
        """Every tensor that is needed is there, in its shape, and there is no other."""
        a, found = self.architecture, self._tensors.shapes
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
        return self._parts(*self._family.stored(index))

    def _parts(self, stored: Mapping[str, Stored], prefix: str) -> Parts:
        def stacked(part: Stored, kind: str) -> Singles:
            pieces = [self._tensors.read(f"{prefix}{name}{kind}") for name in part.shapes]
            if part.layout == "gated":
                both = pieces[0].reshape(self.architecture.heads, 2, -1).swapaxes(0, 1)
                queries, gates = both.reshape(2, -1, *pieces[0].shape[1:])
                pieces = [queries, *pieces[1:], gates]
            whole = np.concatenate([p.T if part.layout == "transposed" else p for p in pieces])
            if part.layout == "by head":
                by_head = whole.reshape(self.architecture.heads, 3, -1)
                whole = by_head.swapaxes(0, 1).reshape(whole.shape)
            return np.ascontiguousarray(whole)

        return {
            name: Part(stacked(part, part.suffix), stacked(part, ".bias") if part.bias else None)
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

    def walk(
        self, title: str = "Running the floating model"
    ) -> Iterator[tuple[int | Placement, Parts]]:
        for step in track(self.steps(), title):
            yield step, self.block(step) if isinstance(step, int) else {}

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


def _as_saved(family: Family, tensors: Tensors) -> Family:
    """In transformers' form or in MLX's, whichever more tensors fit; or else as the files say."""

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


def _check_sizes(a: decoder.Architecture) -> None:
    heads = (1 + a.attention_gated) * a.heads + 2 * a.key_heads
    sides = [a.width, a.hidden * (1 + a.gated), heads * a.head_width]
    shared = [(a.heads, a.key_heads)]
    limits = [
        ("the context", a.context, MAX_CONTEXT),
        ("the width of a head", a.head_width, MAX_HEAD_WIDTH),
        ("the norms' epsilon", a.epsilon, 1),
    ]
    for own in {own for own in a.attention if isinstance(own, DeltaNet)}:
        sides.append(2 * (own.keys + own.values + own.heads))
        shared.append((own.heads, own.key_heads))
        limits.append(("the width of a key of linear attention", own.key_width, MAX_KEY_WIDTH))
        limits.append(("the length of the convolution", own.taps, MAX_TAPS))
    for what, size, most in *limits, ("the widest matrix's side", max(sides), MAX_WIDTH):
        if not 0 < size <= most:
            raise HdccError(f"{what} is {size:,}, and hdcc takes at most {most:,}")
    for heads, key_heads in shared:
        if heads % key_heads:
            raise HdccError(f"{heads} heads cannot share {key_heads} heads of keys evenly")
