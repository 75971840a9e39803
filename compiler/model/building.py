"""Calibrates, rounds and lowers a model, one stage at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...runtime.format.artifact import decode, encode
from ...runtime.format.ir import NO_ESCAPE, Opcode, Operation
from ...runtime.format.model_file import Role, Stage
from ..graph.block_arrays import BlockArrays
from ..graph.block_lowering import Rounder
from ..graph.ops import Array
from ..mesh.placement import Placement
from ..precision.projection import Widths
from ..precision.rotation import (
    Grid,
    Rotation,
    Rounded,
    Singles,
    choose_rotation,
    feedback_from,
    round_weights,
)
from . import decoder
from .lowering import Lowered, Lowering
from .native import Ids, NativeModel
from .shelf import Shelf

TIED_GAINS = 4.0
"""A tied head's columns are also the embedding's, so none may be shrunk or grown much."""
BAND_ROWS = 2000
"""Rounding makes several copies of what it is given, so it is given so many rows at a time. A power
of two would be slower: the columns of a band would collide in the cache."""


class Map(NamedTuple):
    """One affine map of the model."""

    name: str
    block: int | None = None

    def __str__(self) -> str:
        return self.name if self.block is None else f"block {self.block} {self.name}"


HEAD, EMBEDDING = Map("head"), Map("embedding")


@dataclass(frozen=True)
class Recipe:
    weight_bits: int = 8
    operand_bits: int | None = None
    feedback: bool = False
    """Whether each weight's rounding makes up for that of those before it."""


@dataclass
class Built:
    stages: Shelf
    rotations: dict[Map, Rotation] = field(default_factory=dict)
    projections: dict[Map, list[tuple[int, int]]] = field(default_factory=dict)
    """The stage and the operation of each slice of each map."""

    def operations(self, which: Map) -> Iterator[Operation]:
        for stage, index in self.projections[which]:
            yield decode(self.stages[stage].data).operations[index]


class Watcher(BlockArrays):
    """Keeps what each affine map is given."""

    def __init__(self) -> None:
        self.seen: dict[str, Singles] = {}

    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        self.seen[name] = x
        return super().affine(name, x, weight, bias)


def build(native: NativeModel, ids: Ids, recipe: Recipe, title: str, stages: Shelf) -> Built:
    """`ids` are the passages to calibrate on, and `stages` is empty."""
    return _Builder(native, recipe, Built(stages)).build(ids, title)


class _Builder:
    def __init__(self, native: NativeModel, recipe: Recipe, built: Built) -> None:
        self._native, self._recipe, self._built = native, recipe, built
        self._lowering = Lowering(native, recipe.operand_bits)

    def build(self, ids: Ids, title: str) -> Built:
        native, built = self._native, self._built
        if not native.tied:
            self._table()
        entry_at = len(built.stages)
        built.stages.append(Stage(Role.ENTRY, b""))  # It follows from the embedding's rotation.
        x = native.enter(ids)
        for step, parts in native.walk(title):
            x = native.apply(step, x, watcher := Watcher(), parts)
            if isinstance(step, Placement):
                built.stages.append(Stage(Role.BLOCK, step.program.data))
            else:
                self._block(step, parts, watcher.seen)
            del parts, watcher  # before the next block is read
        self._head(native.leave(x))

        rotation = built.rotations[HEAD if native.tied else EMBEDDING]
        built.stages[entry_at] = self._lowering.entry(rotation)
        return built

    def _rounder(self, rotation: Rotation, feedback: Sequence[Singles] = ()) -> Rounder:
        bits = self._recipe.weight_bits
        return lambda _, weight: (rotation, _rounded_in_bands(weight, rotation, bits, feedback))

    def _calibrated(
        self, which: Map, seen: Singles, squares: Array, spread_of_gains: float = np.inf
    ) -> Rounder:
        rotation, rotated = choose_rotation(seen, np.sqrt(squares), spread_of_gains)
        self._built.rotations[which] = rotation
        return self._rounder(rotation, feedback_from(rotated) if self._recipe.feedback else ())

    def _add(self, lowered: Lowered, block: int | None = None) -> None:
        for name, at in lowered.projections.items():
            places = self._built.projections.setdefault(Map(name, block), [])
            places.append((len(self._built.stages), at))
        self._built.stages.append(lowered.stage)

    def _block(self, index: int, parts: decoder.Parts, seen: Mapping[str, Singles]) -> None:
        def rounded(name: str, weight: Array) -> tuple[Rotation, Rounded]:
            return self._calibrated(Map(name, index), seen[name], _squares(weight))(name, weight)

        self._add(self._lowering.block(index, parts, rounded), index)

    def _head(self, seen: Singles) -> None:
        native = self._native
        squares = sum(_squares(native.head(rows)) for rows in native.slices)
        rounded = self._calibrated(HEAD, seen, squares, TIED_GAINS if native.tied else np.inf)
        for rows in native.slices:
            self._add(self._lowering.head(native.head(rows), rounded))

    def _table(self) -> None:
        rotation = self._built.rotations[EMBEDDING] = table_rotation(self._native)
        for rows in self._native.slices:
            self._add(self._lowering.table(self._native.embedding(rows), self._rounder(rotation)))


def table_rotation(native: NativeModel) -> Rotation:
    """An embedding that is not tied has no operand to suit."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], native.architecture.width)
    return Rotation(0 * signs, signs / 8)


def _rounded_in_bands(
    weight: Singles, rotation: Rotation, bits: int, feedback: Sequence[Singles] = ()
) -> Rounded:
    rows = np.split(weight, range(BAND_ROWS, len(weight) - BAND_ROWS // 2, BAND_ROWS))
    bands = [round_weights(own, rotation, bits, feedback) for own in rows]
    grids = (
        band.grid._replace(integers=np.ascontiguousarray(band.grid.integers)) for band in bands
    )
    grid = Grid(*map(np.concatenate, zip(*grids, strict=True)))
    errors = [band.first_error for band in bands if band.first_error is not None]
    return Rounded(grid, np.concatenate(errors) if errors else None)


def _squares(weight: Array) -> Array:
    return np.einsum("rc,rc->c", weight, weight).astype(np.float64)


def weights_of(native: NativeModel, which: Map) -> Iterator[Singles]:
    """A map's floating weights, slice by slice."""
    if which.block is not None:
        return iter([native.block(which.block)[which.name].weight])
    return map(native.head if which == HEAD else native.embedding, native.slices)


def with_widths(native: NativeModel, built: Built, widths: Mapping[Map, Widths]) -> Shelf:
    """The stages, with more bits for some maps. Their rotations and all else stay as they are."""
    stages = built.stages.copy()
    for which, wanted in widths.items():
        slices = zip(built.projections[which], weights_of(native, which), strict=True)
        for (stage, at), weight in slices:
            artifact = decode(stages[stage].data)
            operations, old = artifact.operations, artifact.operations[at]
            if wanted.weights != old.parameters["bits"]:
                rounded = _rounded_in_bands(weight, built.rotations[which], wanted.weights)
                [(_, new)] = rounded.projections()
                operand_at, addend = old.arguments
                if operations[addend].code is Opcode.FIRST:  # which made up for the old rounding
                    addend = operations[addend].arguments[0]
                operations[at] = replace(new, arguments=(operand_at, addend))
            if wanted.operand != (operand := operations[old.arguments[0]]).parameters["bits"]:
                parameters = {"bits": wanted.operand, "escape": NO_ESCAPE}
                operations[old.arguments[0]] = replace(operand, parameters=parameters)
            stages[stage] = Stage(stages[stage].role, encode(artifact))
    return stages
