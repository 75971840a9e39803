"""The one walk through a model's layers: it calibrates, quantises and lowers each, to a `Plan`.

Memory holds one block at a time. Where the plan has sensitivities, the floating and the quantised
model advance side by side, so that each map can make up for the errors of those before it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...runtime.format.model_file import Role, Stage
from ...runtime.heap import reusing_memory
from ..disk_cache import Arrays, DiskCache
from ..graph.block_arrays import BlockArrays
from ..graph.calibrating import CalibratingArrays
from ..graph.ops import Singles
from ..mesh.placement import Placement
from ..quantise.affine import Calibration, quantise_affine
from ..quantise.hadamard import Rotation
from ..quantise.hessian import FirstToken, RotatedInputs, column_norms
from .architecture import Attention, Parts
from .block_quantiser import BlockQuantiser, Maps
from .key_smoothing import as_arrays, smooth_keys
from .lowering import Lowering
from .native import Ids, NativeModel
from .plan import EMBEDDING, HEAD, Map, Plan, Weighting, slices_of
from .targets import Targets

TIED_GAIN_LIMIT = 4.0
"""A tied head's columns are also the embedding's, so none may be shrunk or grown much."""


@dataclass(frozen=True)
class QuantisedModel:
    """A model's stages, which stay on disk until each is asked for."""

    roles: dict[str, Role]
    """By the name of each stage, in the order of the file."""
    caches: tuple[DiskCache, ...]
    """A stage is read from the first that has it. The last is the quantiser's own."""

    def __len__(self) -> int:
        return len(self.roles)

    def __iter__(self) -> Iterator[Stage]:
        return (Stage(role, self.program(name)) for name, role in self.roles.items())

    def program(self, name: str) -> bytes:
        return next((cache for cache in self.caches if name in cache), self.caches[-1]).read(name)

    def stages_with(self, which: Map) -> list[str]:
        if which.block is not None and not which.of_experts:
            return [_name_of(which.block)]
        start = which.name if which.block is None else f"{_name_of(which.block)} expert"
        return [name for name in self.roles if name.startswith(start)]

    def key_smoothing(self, block: int) -> Arrays:
        """The `centre` and the `gains` of a block's keys, or nothing if it has no attention."""
        return self.caches[-1].get(f"{_name_of(block)} keys")

    def rotation(self, which: Map, piece: int = 0) -> Rotation:
        """Each expert has its own. The slices of the vocabulary share one."""
        return Rotation(**self.caches[-1][f"{which} rotation {piece * which.of_experts}"])


@reusing_memory()
def quantise_model(
    native: NativeModel, plan: Plan, ids: Ids, cache: DiskCache, title: str = "Quantising"
) -> QuantisedModel:
    """Calibrate on the passages `ids`. What `cache` holds must come from the same arguments."""
    return _Walk(native, plan, ids, cache).run(title)


class _Walk:
    def __init__(self, native: NativeModel, plan: Plan, ids: Ids, cache: DiskCache) -> None:
        self._native, self._plan, self._ids, self._cache = native, plan, ids, cache
        self._lowering = Lowering(native, plan.activation_bits)
        self._table = HEAD if native.tied else EMBEDDING
        self._meshes = {mesh.blocks[0]: mesh for mesh in plan.meshes}

    def run(self, title: str) -> QuantisedModel:
        native, replaced = self._native, [n for mesh in self._plan.meshes for n in mesh.blocks[1:]]
        steps = [step for step in native.steps() if step not in replaced]
        last = self._cache.fold(title, steps, self._start, self._advance)
        if self._plan.sensitivities is None:
            self._vocabulary(HEAD, self._head_calibration(native.leave(last["floating"])))
            if not native.tied:
                self._vocabulary(
                    EMBEDDING, Calibration(Rotation.of_signs(native.architecture.embedding_width))
                )

        roles = dict.fromkeys([] if native.tied else self._slices(EMBEDDING), Role.TABLE)
        roles["entry"] = Role.ENTRY
        roles |= dict.fromkeys(map(_name_of, steps), Role.BLOCK)
        roles |= dict.fromkeys(self._slices(HEAD), Role.HEAD)
        for block in (step for step in steps if isinstance(step, int)):
            roles |= {
                _name_of_expert(block, number): Role.EXPERT for number in native.experts(block)
            }
        return QuantisedModel(roles, (self._cache,))

    def _start(self) -> Arrays:
        state, known = {"floating": self._native.enter(self._ids)}, self._plan.sensitivities
        if known is not None:
            maps = dict.fromkeys([self._table, HEAD])
            embedded = {which: self._vocabulary(which, known.calibration(which)) for which in maps}
            state["quantised"] = self._native.enter_from(embedded[self._table])
        return state

    def _advance(self, step: int | Placement, state: Arrays) -> Arrays:
        native, floating = self._native, state["floating"]
        if isinstance(step, Placement):
            self._cache.write(_name_of(step), step.program.data)
            return {"floating": native.apply(step, floating, BlockArrays(), {})}
        parts = native.block(step)
        if "quantised" not in state:
            return {"floating": self._block(step, parts, floating, None, {})}

        x, weightings = state["quantised"], dict[str, Weighting]()
        targets = Targets((floating - x)[..., : native.architecture.width])
        after = native.apply(step, floating, targets, parts)
        if mesh := self._meshes.get(step):
            for later in mesh.blocks[1:]:
                after = native.apply(later, after, CalibratingArrays(), native.block(later))
            parts, weightings = mesh.fit(parts, x, targets, after - floating)
        floating[:] = after  # The caller holds the old state, so its memory is used again.
        del after
        return {"floating": floating, "quantised": self._block(step, parts, x, targets, weightings)}

    def _block(
        self,
        index: int,
        parts: Parts,
        x: Singles,
        targets: Targets | None,
        weightings: dict[str, Weighting],
    ) -> Singles:
        """Store the block's stage, and give its output."""

        def keep_expert(number: int, own: Parts, maps: Maps) -> None:
            self._cache.write(_name_of_expert(index, number), self._lowering.expert(own, maps))
            self._keep_rotations(index, maps, number)

        quantiser = BlockQuantiser(self._plan, index, parts, targets, weightings, keep_expert)
        y = self._native.apply(index, x, quantiser, parts)
        a, smoothing = self._native.architecture, None
        if isinstance(own := a.attention[index], Attention) and quantiser.attended:
            smoothing = smooth_keys(
                *quantiser.attended, own.heads, own.scale, own.rotary, a.context
            )
            if "sinks" in parts:  # Centring would move the keys' scores, and not the sinks'.
                smoothing = smoothing._replace(centre=0 * smoothing.centre)
            self._cache[f"{_name_of(index)} keys"] = as_arrays(smoothing)
        program = self._lowering.block(index, parts, quantiser.maps, smoothing)
        self._cache.write(_name_of(index), program)
        self._keep_rotations(index, quantiser.maps)
        return y

    def _keep_rotations(self, index: int, maps: Maps, expert: int = 0) -> None:
        for name, quantised in maps.items():
            self._cache[f"{Map(name, index)} rotation {expert}"] = vars(quantised.rotation)

    def _head_calibration(self, x: Singles) -> Calibration:
        inputs = head_inputs(self._native, x)
        return Calibration.of(inputs, inputs.hessians() if self._plan.error_feedback else [])

    def _vocabulary(self, which: Map, calibration: Calibration) -> Singles:
        """Store each slice of the head or the embedding. Gives the passages' quantised rows."""
        native, ids, rotation = self._native, self._ids, calibration.rotation
        bits = self._plan.bits_of(which, native.architecture.vocabulary)
        embedded = np.empty((*ids.shape, len(rotation.gains)), np.float32)
        lower = self._lowering.head if which == HEAD else self._lowering.table
        for name, rows in self._slices(which).items():
            weight = native.head(rows) if which == HEAD else native.embedding(rows)
            quantised = quantise_affine(weight, bits[rows], self._plan.codebook, calibration)
            self._cache.write(name, lower(weight, quantised))
            if (inside := (ids >= rows.start) & (ids < rows.stop)).any():
                read = quantised.matrix.weights[ids[inside] - rows.start]
                embedded[inside] = rotation.original_weights(read)
        self._cache[f"{which} rotation 0"] = vars(rotation)
        if which == self._table:
            self._cache.write("entry", self._lowering.entry(rotation))
        return embedded

    def _slices(self, which: Map) -> dict[str, slice]:
        bits = self._plan.bits_of(which, self._native.architecture.vocabulary)
        return {f"{which} {rows.start}": rows for rows in slices_of(bits)}


def _name_of(step: int | Placement) -> str:
    return f"block {step}" if isinstance(step, int) else str(step)


def _name_of_expert(block: int, number: int) -> str:
    return f"{_name_of(block)} expert {number}"


def head_inputs(native: NativeModel, x: Singles) -> RotatedInputs:
    norms = np.linalg.norm([column_norms(weight) for weight in weights_of(native, HEAD)], axis=0)
    limit = TIED_GAIN_LIMIT if native.tied else math.inf
    return RotatedInputs.of(x, norms, FirstToken(), gain_limit=limit)


def weights_of(native: NativeModel, which: Map) -> Iterator[Singles]:
    """A map's floating weights, slice by slice or expert by expert."""
    if which.block is None:
        return map(native.head if which == HEAD else native.embedding, native.slices)
    parts, numbers = native.block(which.block), native.experts(which.block)
    names = [f"{which.name} {number}" for number in numbers] if which.of_experts else [which.name]
    return (parts[name].weight for name in names)
