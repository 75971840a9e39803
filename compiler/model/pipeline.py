"""The compiler for a whole model, from end to end."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike as OsPath
from typing import Any

import numpy as np

from ...runtime import ArtifactError, HdccError, Model, Program, load, load_mesh
from ...runtime.files import MANIFEST, PathLike, artifacts_in
from ...runtime.format.artifact import encode
from ...runtime.format.model_file import Stage, encode_model
from ...runtime.text.vocabulary import Text
from ...runtime.verify.models import known_logits
from ..compiled import Compiled, versions
from ..mesh.floating import FloatProgram
from ..mesh.pipeline import compile_mesh
from ..mesh.placement import (
    PROBE_TOKENS,
    Placement,
    fingerprint_from,
    open_mesh,
    place,
    saved_meshes,
)
from ..names import public_name
from ..openings import FITTING, SCORING
from ..precision.projection import Widths
from ..precision.search import check_widths
from .building import Built, Map, Recipe, build, with_widths
from .checkpoint import find_checkpoint, read_json
from .companions import read_companions
from .native import NativeModel
from .passages import laid_end_to_end, openings_as_tokens, written_by
from .probes import Distance, Reference, probe
from .widening import Side, fewest, rank

DEFAULT_MAX_KL = 0.005
"""At 8 bits: about where agreement falls to 95%. Each bit fewer has four times the error."""
PASSAGE_TOKENS = 128
DRAFT_PASSAGES, CALIBRATION_PASSAGES, PROBE_PASSAGES = 6, 24, 8
WIDER_WEIGHTS = (12, 16)


def compile_model(
    model: PathLike,
    meshes: Iterable[Any] = (),
    *,
    weight_bits: int | None = None,
    operand_bits: int | None = None,
    max_kl: float | None = None,
    name: str | None = None,
) -> Compiled:
    """Compile and probe a model, from its name on the Hub or its folder.

    `meshes` go in their windows: each is a path, a mesh or a compiled one. A folder from `compress`
    or `save_model` brings its own. `name` is what to call a model whose folder does not say.
    """
    check_widths(weight_bits, operand_bits)
    limit = DEFAULT_MAX_KL * 4 ** max(8 - (weight_bits or 8), 0) if max_kl is None else max_kl
    if not 0 < limit < math.inf:
        raise HdccError(f"--max-kl must be a number above zero, not {max_kl}")
    folder = find_checkpoint(model)
    native, saved = NativeModel(folder), read_json(folder / MANIFEST)
    name = public_name(name or saved.get("model") or str(model))
    own = [mesh.opened(folder) for mesh in saved_meshes(saved, folder)] if saved else []
    _place_meshes(native, own, meshes, name)
    about, tokenizer = read_companions(folder, native.architecture.vocabulary)
    packer = _Packer(native, {"model": name, "family": native.kind, **about}, tokenizer)

    recipe = Recipe(weight_bits or 8, operand_bits)
    built, reference, calibrated = _calibrate(native, packer, recipe)
    widening = _Widening(native, built, packer, reference, recipe, weight_bits is None)
    widths, distance = widening.within(limit)
    stages = with_widths(native, built, widths)
    draft = packer.pack(stages)
    fast = load(draft)
    record = {
        "blocks": native.depth,
        "width": native.architecture.width,
        "windows": [[mesh.first, mesh.last] for mesh in native.placements],
        "meshes": [_fit_of(mesh.program) for mesh in native.placements],
        "versions": versions(),
        "precision": {
            "weight_bits": recipe.weight_bits,
            "operand_bits": operand_bits or 8,
            "widened": {
                str(which): {"weight_bits": own.weights, "operand_bits": own.operand}
                for which, own in widths.items()
            },
        },
        "probes": {
            "calibrated_on_tokens": calibrated,
            "kl": float(f"{distance.kl:.4g}"),
            "agreement": round(distance.agreement, 4),
            "kl_measured_on_tokens": reference.ids.size,
            "max_kl": limit,
            **probe(draft, fast, reference.ids),
        },
        "known_answer": known_logits(fast),
    }
    del draft, fast
    final = load(data := packer.pack(stages, record))
    if known_logits(final) != record["known_answer"]:
        raise HdccError("the artifact changed when it was reloaded, which is a fault in hdcc")
    return Compiled(data, final.provenance | {"bytes": len(data), "sha256": final.digest})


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
    ids = np.array([PROBE_TOKENS[: a.context]]) % a.vocabulary
    native.placements = [
        mesh._replace(program=_compiled(mesh))
        for mesh in placed(name=name, fingerprint=fingerprint_from(native.enter(ids)))
    ]


def _compiled(mesh: Placement) -> Program:
    """With its window in its header, whatever it was saved with."""
    program = mesh.program
    if isinstance(program, FloatProgram):
        program = load_mesh(compile_mesh(program.mesh).data)
    name = program.model and public_name(program.model)
    return load_mesh(encode(replace(program.artifact, model=name, blocks=mesh[:2])))


def _fit_of(program: Any) -> dict[str, Any]:
    """What tells whether a text is held out from a mesh. Its stage has the rest of its record."""
    fit = program.provenance.get("mesh", {}).get("provenance") or {}
    return {key: fit[key] for key in ("articles", "marks", "spacing") if key in fit}


@dataclass(frozen=True)
class _Packer:
    native: NativeModel
    about: dict[str, Any]
    tokenizer: bytes

    def pack(self, stages: Sequence[Stage], record: dict[str, Any] | None = None) -> bytes:
        a, whole = self.native.architecture, self.about | (record or {})
        return encode_model(stages, a.vocabulary, a.context, whole, self.tokenizer)

    def run(self, stages: Sequence[Stage]) -> Model:
        try:
            model: Model = load(self.pack(stages))
        except ArtifactError as error:
            raise HdccError(f"the model does not fit the integer arithmetic: {error}") from None
        return model


def _calibrate(
    native: NativeModel, packer: _Packer, recipe: Recipe
) -> tuple[Built, Reference, int]:
    """A draft, calibrated on the openings alone, writes the text for the real thing, and its probe.

    The floating model could write it too, but only with every block in memory at once.
    """
    a, packed = native.architecture, packer.tokenizer
    text = Text(lambda: zlib.decompress(packed).decode(), packer.about) if packed else None
    fitting, scoring = (
        openings_as_tokens(text, openings, a.vocabulary, seed)
        for seed, openings in enumerate((FITTING, SCORING))
    )
    length = min(PASSAGE_TOKENS, a.context)
    first = laid_end_to_end(fitting, DRAFT_PASSAGES, length)
    draft = packer.run(build(native, first, Recipe(feedback=False), "Drafting").stages)
    ids = written_by(draft, fitting, CALIBRATION_PASSAGES, length, 0)
    probes = written_by(draft, scoring, PROBE_PASSAGES, length, 1)
    del draft
    return build(native, ids, recipe, "Rounding"), Reference(native, probes), ids.size


@dataclass
class _Widening:
    native: NativeModel
    built: Built
    packer: _Packer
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
