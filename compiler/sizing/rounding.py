"""Rounds a model to a plan, one matrix at a time, each on what the rounded model gives it.

The native and the rounded model advance side by side. Before a matrix is rounded, it is refitted to
put back whatever part of the errors so far its input can predict. A mesh is fitted from what the
rounded model gives it to what the native one makes, and is then rounded as a block is.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from ...runtime.format.model_file import Role, Stage
from ..graph.block_arrays import BlockArrays
from ..graph.ops import Array
from ..model import decoder
from ..model.building import EMBEDDING, HEAD, Map, Watcher
from ..model.lowering import Lowering
from ..model.native import Ids, NativeModel
from ..model.shelf import Shelf
from ..precision.feedback import column_parts, factored
from ..precision.rotation import Rotation, Rounded, Singles, onto_grid, ordinary_tokens
from .keeping import Arrays
from .meshes import PlannedMesh, fitted_maps, seen_by_mesh, with_mesh, with_neurons
from .operands import Operands, energies
from .planner import Plan, slices_of
from .survey import Survey, Surveyed

FOLLOWED_BY = {"out": "attended_norm", "decoder": "attended_norm", "down": "down_norm"}
"""The maps that add to the residual, unless the block has this norm after them."""
LARGEST_ERROR = 3.0
"""In a refit, no token's error counts as more than this many times the median one."""


def round_to(plan: Plan, native: NativeModel, survey: Survey, ids: Ids) -> Shelf:
    """`ids` are the passages to fit on."""
    kept, lowering = (
        survey.kept.made_from(ids, plan.meshes, list(plan.bits.values())),
        Lowering(native),
    )
    table = HEAD if native.tied else EMBEDDING

    def vocabulary(which: Map) -> Singles:
        """Keeps each slice's stage, and gives the rounded rows of the passages' tokens."""
        surveyed, bits = survey[which], plan.bits[which]
        rotation, inputs = surveyed.rotation, np.asarray(surveyed.inputs)
        feedback = [factored(inputs[part, part])[0] for part in column_parts(len(inputs))]
        read, lower = (
            (native.head, lowering.head) if which == HEAD else (native.embedding, lowering.table)
        )
        found = np.empty((*ids.shape, native.architecture.width), np.float32)
        for rows in slices_of(bits):
            grid = onto_grid(rotation.weights(weight := read(rows)), bits[rows], feedback)
            lowered = lower(weight, partial(_given, {which.name: (rotation, Rounded(grid))}))
            keep(f"{which} {rows.start}", lowered.stage)
            inside = (ids >= rows.start) & (ids < rows.stop)
            found[inside] = rotation.unrotated(grid.weights)[ids[inside] - rows.start]
        return found

    def keep(name: str, stage: Stage) -> None:
        kept[name] = {"data": np.frombuffer(stage.data, np.uint8)}

    def start() -> Arrays:
        embedded = {which: vocabulary(which) for which in {table, HEAD}}
        return {"native": native.enter(ids), "rounded": native.enter_from(embedded[table])}

    def advance(index: int, state: Arrays) -> Arrays:
        parts, watcher, x = native.block(index), _Native(), state["rounded"]
        wanted = native.apply(index, state["native"], watcher, parts)
        ops = _Refitting(index, parts, watcher, state["native"] - x, survey, plan)
        for mesh in (mesh for mesh in plan.meshes if mesh.first == index):
            for later in range(index + 1, mesh.last + 1):
                wanted = native.apply(later, wanted, BlockArrays(), native.block(later))
            parts = ops.take(mesh, native.architecture, x, wanted - state["native"])
        x = native.apply(index, x, ops, parts)
        keep(f"block {index}", lowering.block(index, parts, partial(_given, ops.rounded)).stage)
        return {"native": wanted, "rounded": x}

    def stages(role: Role, names: list[str]) -> Iterator[Stage]:
        return (Stage(role, kept[name]["data"].tobytes()) for name in names)

    def sliced(role: Role, which: Map) -> Iterator[Stage]:
        return stages(role, [f"{which} {rows.start}" for rows in slices_of(plan.bits[which])])

    inside = {index for mesh in plan.meshes for index in range(mesh.first + 1, mesh.last + 1)}
    steps = [index for index in range(native.depth) if index not in inside]
    kept.in_turn("Rounding", steps, start, advance)
    shelf = Shelf(kept.folder)
    for stage in chain(
        [] if native.tied else sliced(Role.TABLE, EMBEDDING),
        [lowering.entry(survey[table].rotation)],
        stages(Role.BLOCK, [f"block {index}" for index in steps]),
        sliced(Role.HEAD, HEAD),
    ):
        shelf.append(stage)
    return shelf


def _given(
    rounded: Mapping[str, tuple[Rotation, Rounded]], name: str, _: Array
) -> tuple[Rotation, Rounded]:
    return rounded[name]


class _Native(Watcher):
    """Also keeps what the maps that may add to the residual make."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[str, Singles] = {}

    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        y = super().affine(name, x, weight, bias)
        self.made |= {name: y} if name in FOLLOWED_BY else {}
        return y


class _Refitting(BlockArrays):
    """Runs one block of the rounded model, and rounds each map as it comes to it."""

    def __init__(
        self,
        index: int,
        parts: decoder.Parts,
        native: _Native,
        behind: Singles,
        survey: Survey,
        plan: Plan,
    ) -> None:
        """`behind` is the native model's residual less the rounded one's."""
        self._index, self._parts, self._native = index, parts, native
        self._behind, self._survey, self._plan = behind, survey, plan
        self.rounded: dict[str, tuple[Rotation, Rounded]] = {}
        self._standing_for: dict[str, Map] = {}
        """A mesh's maps that have inputs of their own, and the map whose outputs each makes."""

    def take(
        self, mesh: PlannedMesh, a: decoder.Architecture, x: Singles, update: Singles
    ) -> decoder.Parts:
        """Put a mesh in the block, whose input is `x`. `update` is that of its native blocks."""
        last, made = mesh.replaced[-1], self._native.made
        if mesh.replaces == "mlp":
            self._parts = with_neurons(self._parts, self._survey.neurons(mesh.first, mesh.size))
            self._standing_for["down"] = last
            return self._parts
        made["decoder"] = update if mesh.replaces == "window" else made["out"]
        self._parts = with_mesh(self._parts, mesh, {})
        wanted = made["decoder"] + (self._behind if self._adds("decoder") else 0)
        seen, metric = seen_by_mesh(a, self._parts, x), self._survey[last].outputs
        [maps] = fitted_maps(seen, wanted, metric, [mesh.size])
        self._parts = {**self._parts, **maps}
        self._standing_for |= {"encoder": mesh.replaced[0], "decoder": last}
        return self._parts

    def _adds(self, name: str) -> bool:
        return name in FOLLOWED_BY and FOLLOWED_BY[name] not in self._parts

    def _surveyed(self, name: str, x: Singles, weight: Singles) -> Surveyed:
        if name not in self._standing_for:
            return self._survey[Map(name, self._index)]
        like = self._survey[self._standing_for[name]]
        if name == "encoder":  # A mesh takes no notice of the first token.
            like = Surveyed(like.rotation, like.costs)
        elif name == "decoder":
            like = replace(like, first_apart=True)
        return like.meeting(x, weight)

    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        surveyed, which = self._surveyed(name, x, weight), Map(name, self._index)
        rotation, rows = surveyed.rotation, x.reshape(-1, x.shape[2])
        apart = surveyed.first_apart
        operands = Operands(
            rotation.operand(rows), x.shape[1], ordinary_tokens(x), surveyed.first_weight, apart
        )
        moments = operands.moments(rotation, np.asarray(surveyed.spread), len(rows))

        # What the outputs lack, before this map is rounded, is `outputs(lacking)`.
        given, made = self._native.seen.pop(name, x), self._native.made.pop(name, None)
        if made is None:  # A mesh's encoder was fitted to this very input, and lacks nothing.
            lacking = given.reshape(rows.shape) - rows
        else:
            wanted = (made + self._behind if self._adds(name) else made).reshape(len(rows), -1)
            lacking = wanted - super().affine(name, rows, weight, bias)

        def outputs(lacks: Singles) -> Singles:
            return lacks @ weight.T if made is None else lacks

        rotated = rotation.weights(weight)
        refitted = rotated + _correction(operands, moments, lacking, outputs)
        feedback = [factored(own)[0] for own in moments]
        grid = onto_grid(refitted, self._plan.bits[which], feedback, surveyed.outputs)

        weights, means = grid.weights, map(operands.means, (lacking, operands.rotated))
        usual, first = (
            outputs(lacks) + (rotated - weights) @ operand
            for lacks, operand in zip(*means, strict=True)
        )
        self.rounded[name] = rotation, Rounded(grid, first - usual if apart else None, usual)
        y = operands.rotated @ weights.T
        y += weight @ rotation.centre.astype(np.float32) + usual + (0 if bias is None else bias)
        y[operands.firsts] += first - usual
        if self._adds(name):
            self._behind = (wanted - y).reshape(self._behind.shape)
        return y.reshape(*x.shape[:2], -1)


def _correction(
    operands: Operands,
    moments: list[Singles],
    lacking: Singles,
    outputs: Callable[[Singles], Singles],
) -> Singles:
    """The change of the rotated weights that best gives `outputs(lacking)`, by ridge regression.

    Much of what is lacking is noise. So each half of the passages proposes a change, and
    their sum is scaled by how far they agree.
    """
    rows, roots = operands.weighed
    targets = operands.centred(lacking) * roots
    sizes = np.sqrt(energies(targets))
    limits = np.full(len(sizes), LARGEST_ERROR * np.median(sizes), np.float32)
    limits[operands.firsts] *= np.sqrt(min(operands.first_weight, operands.length))
    targets *= np.minimum(1, limits / sizes)[:, None]
    middle = len(rows) // operands.length // 2 * operands.length
    halves = slice(middle), slice(middle, None)
    crossed = np.hstack([rows[half].T @ targets[half] for half in halves])
    changes = []
    for part, own in zip(column_parts(rows.shape[1]), moments, strict=True):
        one, other = map(outputs, np.hsplit(np.linalg.solve(own, crossed[part]), 2))
        pull, other_pull = map(outputs, np.hsplit(crossed[part], 2))
        agreed, whole = np.vdot(one, other_pull), np.vdot(one + other, pull + other_pull)
        changes.append((one + other) * np.clip(4 * agreed / (whole + 1e-30), 0, 1))
    return np.asarray(np.vstack(changes).T / len(changes), np.float32)
