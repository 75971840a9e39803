"""The compiler for a whole model, from end to end."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike as OsPath
from typing import Any

from ...runtime import HdccError, Model, Program, load_mesh
from ...runtime.files import MANIFEST, PathLike, artifacts_in
from ...runtime.format.artifact import encode
from ..compiled import Compiled
from ..mesh.floating import FloatProgram
from ..mesh.pipeline import compile_mesh
from ..mesh.placement import (
    Placement,
    open_mesh,
    place,
    saved_meshes,
)
from ..names import public_name
from ..openings import FITTING, SCORING
from ..precision.projection import Widths
from ..precision.search import check_widths
from .building import Built, Map, Recipe, build, with_widths
from .checkpoint import read_json
from .native import NativeModel, compilable_checkpoint
from .packing import Packer
from .passages import laid_end_to_end, written_by
from .probes import Distance, Reference
from .shelf import Shelf
from .widening import Side, fewest, rank

DEFAULT_MAX_KL = 0.005
"""At 8 bits: about where agreement falls to 95%. Each bit fewer has four times the error."""
PASSAGE_TOKENS = 128
DRAFT_PASSAGES, PROBE_PASSAGES = 6, 8
CALIBRATION_PASSAGES, FEEDBACK_PASSAGES = 8, 24
"""Feedback needs the moments of every pair of channels, and so more text."""
WIDER_WEIGHTS = (12, 16)


def compile_model(
    model: PathLike,
    meshes: Iterable[Any] = (),
    *,
    weight_bits: int | None = None,
    operand_bits: int | None = None,
    max_kl: float | None = None,
    name: str | None = None,
    scratch: PathLike | None = None,
) -> Compiled:
    """Compile and probe a model, from its name on the Hub or its folder.

    `meshes` go in their windows: each is a path, a mesh or a compiled one. A folder from `compress`
    or `save_model` brings its own. `name` is what to call a model whose folder does not say.
    The work takes twice the result's size in the folder `scratch`, by default the temporary one.
    """
    check_widths(weight_bits, operand_bits)
    limit = DEFAULT_MAX_KL * 4 ** max(8 - (weight_bits or 8), 0) if max_kl is None else max_kl
    if not 0 < limit < math.inf:
        raise HdccError(f"--max-kl must be a number above zero, not {max_kl}")
    folder = compilable_checkpoint(model)
    native, saved = NativeModel(folder), read_json(folder / MANIFEST)
    name = public_name(name or saved.get("model") or str(model))
    own = [mesh.opened(folder) for mesh in saved_meshes(saved, folder)] if saved else []
    _place_meshes(native, own, meshes, name)
    packer = Packer.of(native, folder, name, scratch)

    recipe = Recipe(weight_bits or 8, operand_bits, feedback=(weight_bits or 8) <= 8)
    built, reference, calibrated = _calibrate(native, packer, recipe)
    widening = _Widening(native, built, packer, reference, recipe, weight_bits is None)
    widths, distance = widening.within(limit)
    record = {
        "precision": {
            "weight_bits": recipe.weight_bits,
            "operand_bits": operand_bits or 8,
            "widened": {
                str(which): {"weight_bits": own.weights, "operand_bits": own.operand}
                for which, own in widths.items()
            },
        },
        "probes": reference.record(distance, calibrated) | {"max_kl": limit},
    }
    return packer.finish(with_widths(native, built, widths), record, reference.ids)


def _place_meshes(
    native: NativeModel, own: list[Placement], meshes: Iterable[Any], name: str
) -> None:
    """Checks the checkpoint's tensors too, since those of replaced blocks may be absent."""
    programs = [
        open_mesh(mesh)
        for given in ([meshes] if isinstance(meshes, str | OsPath) else meshes)
        for mesh in (artifacts_in(given) if isinstance(given, str | OsPath) else [given])
    ]
    if not all(program.blocks for program in programs):
        raise HdccError("a mesh does not record its blocks: compile it with --blocks")
    a = native.architecture
    placed = partial(place, programs, width=a.width, depth=native.depth, taken=own)
    native.placements = placed(name=None)
    native.check_tensors()
    native.placements = [
        mesh._replace(program=_compiled(mesh))
        for mesh in placed(name=name, fingerprint=native.fingerprint)
    ]


def _compiled(mesh: Placement) -> Program:
    """With its window in its header, whatever it was saved with."""
    program = mesh.program
    if isinstance(program, FloatProgram):
        program = load_mesh(compile_mesh(program.mesh).data)
    name = program.model and public_name(program.model)
    return load_mesh(encode(replace(program.artifact, model=name, blocks=mesh[:2])))


def drafted(packer: Packer, openings: list[list[int]]) -> Model:
    """A draft, calibrated on the openings alone, that can write the text for the real thing.

    The floating model could write it too, but only with every block in memory at once.
    """
    length = min(PASSAGE_TOKENS, packer.native.architecture.context)
    ids = laid_end_to_end(openings, DRAFT_PASSAGES, length)
    return packer.run(build(packer.native, ids, Recipe(), "Drafting", Shelf(packer.scratch)).stages)


def _calibrate(native: NativeModel, packer: Packer, recipe: Recipe) -> tuple[Built, Reference, int]:
    fitting, scoring = packer.openings(FITTING, 0), packer.openings(SCORING, 1)
    draft, length = drafted(packer, fitting), min(PASSAGE_TOKENS, native.architecture.context)
    count = FEEDBACK_PASSAGES if recipe.feedback else CALIBRATION_PASSAGES
    ids = written_by(draft, fitting, count, length, 0)
    probes = written_by(draft, scoring, PROBE_PASSAGES, length, 1)
    del draft
    built = build(native, ids, recipe, "Rounding", Shelf(packer.scratch))
    return built, Reference(native, probes), ids.size


@dataclass
class _Widening:
    native: NativeModel
    built: Built
    packer: Packer
    reference: Reference
    recipe: Recipe
    weights_are_free: bool

    def within(self, limit: float) -> tuple[dict[Map, Widths], Distance]:
        tried: dict[tuple[Any, ...], Distance] = {}

        def distance(sides: Sequence[Side], bits: int = 0) -> Distance:
            if (key := tuple((widths := self._widths(sides, bits)).items())) not in tried:
                model = self.packer.run(with_widths(self.native, self.built, widths))
                tried[key] = self.reference.distance(model)
            return tried[key]

        def passes(bits: int, sides: Sequence[Side]) -> bool:
            return distance(sides, bits).kl <= limit

        if (plain := distance(())).kl <= limit:
            return {}, plain
        free = {"weights": self.weights_are_free, "operand": self.recipe.operand_bits is None}
        ranked = [
            s for s in rank(self.native, self.built, self.reference, plain.kl) if free[s.side]
        ]
        for bits in WIDER_WEIGHTS:
            if passes(bits, ranked):
                needed = fewest(ranked, partial(passes, bits))
                return self._widths(needed, bits), distance(needed, bits)
        way = "even at 16 bits" if all(free.values()) else "with the forced widths"
        raise HdccError(
            f"the least KL from the floating model {way} is {min(tried.values()).kl:.3g}, on "
            f"{self.reference.ids.size} tokens that the model wrote; the limit is {limit:g}: "
            f"{'' if all(free.values()) else 'give more bits, or '}raise --max-kl"
        )

    def _widths(self, sides: Sequence[Side], bits: int) -> dict[Map, Widths]:
        usual = Widths(self.recipe.weight_bits, self.recipe.operand_bits or 8)
        widths: dict[Map, Widths] = {}
        for which, side in sides:
            wider = {side: bits if side == "weights" else 16}
            widths[which] = replace(widths.get(which, usual), **wider)
        return widths
