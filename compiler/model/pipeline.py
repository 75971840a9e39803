"""The compiler for a whole model, from end to end."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from operator import index
from os import PathLike as OsPath
from typing import Any

from ...runtime import HdccError, Model, Program, load_mesh
from ...runtime.files import MANIFEST, PathLike, artifacts_in
from ...runtime.format.artifact import encode
from ..compiled import Compiled
from ..disk_cache import DiskCache, Scratch
from ..mesh.floating import FloatProgram
from ..mesh.pipeline import compile_mesh
from ..mesh.placement import Placement, open_mesh, place, saved_meshes
from ..mesh.projection import Widths
from ..mesh.search import check_widths
from ..names import public_name
from ..prompts import FITTING, SCORING
from ..quantise.codebook import EVEN_LEVELS, TRELLIS
from .checkpoint import read_json
from .native import Ids, NativeModel, compilable_checkpoint
from .packing import Packer
from .passages import laid_end_to_end, written_by
from .plan import Plan
from .probes import Reference
from .quantiser import quantise_model
from .widening import Widening

DEFAULT_MAX_KL = 0.005
"""At 8 bits, agreement falls to 95% at about this KL. Each bit fewer has four times the error."""
PASSAGE_TOKENS = 128
DRAFT_PASSAGES, PROBE_PASSAGES = 6, 8
CALIBRATION_PASSAGES, GPTQ_PASSAGES = 8, 24
"""A Hessian has an entry for every pair of channels, and so needs more text."""


def compile_model(
    model: PathLike,
    meshes: Iterable[Any] = (),
    *,
    skip: Iterable[tuple[int, int]] = (),
    weight_bits: int | None = None,
    operand_bits: int | None = None,
    max_kl: float | None = None,
    name: str | None = None,
    revision: str | None = None,
    adapter: PathLike | None = None,
    scratch: PathLike | None = None,
) -> Compiled:
    """Compile and probe a model, from its name on the Hub or its folder.

    `meshes` go in their windows: each is a path, a mesh or a compiled one. A folder from `compress`
    or `save_model` brings its own. `skip` has the first and last block of each window to leave out.
    `name` is what to call a model whose folder does not say.
    `revision` is a branch, a tag or a commit on the Hub, and `adapter` is a LoRA adapter to merge.
    The work takes twice the result's size in the folder `scratch`, by default the temporary one.
    """
    check_widths(weight_bits, operand_bits)
    limit = DEFAULT_MAX_KL * 4 ** max(8 - (weight_bits or 8), 0) if max_kl is None else max_kl
    if not 0 < limit < math.inf:
        raise HdccError(f"--max-kl must be a number above zero, not {max_kl}")
    checkpoint = compilable_checkpoint(model, revision, adapter)
    native, folder = NativeModel(checkpoint), checkpoint.folder
    saved = read_json(folder / MANIFEST)
    name = public_name(name or saved.get("model") or str(model))
    own = [mesh.opened(folder) for mesh in saved_meshes(saved, folder)] if saved else []
    _place_meshes(native, own + _skipped(skip), meshes, name)
    packer = Packer.of(native, checkpoint, name, scratch)

    usual = Widths(weight_bits or 8, operand_bits or 8)
    codebook = EVEN_LEVELS if operand_bits else TRELLIS  # Forcing both asks for one plain datapath.
    plan = Plan(usual.weights, operand_bits, error_feedback=usual.weights <= 8, codebook=codebook)
    ids, probe_ids = _passages(
        packer, GPTQ_PASSAGES if plan.error_feedback else CALIBRATION_PASSAGES
    )
    quantised = quantise_model(native, plan, ids, DiskCache(Scratch(scratch)))

    reference = Reference(native, probe_ids)
    forced = {"weights": weight_bits, "activations": operand_bits}
    free = [kind for kind, bits in forced.items() if bits is None]
    widening = Widening(packer, quantised, reference, usual, free)
    widths, distance = widening.within(limit)
    widened = {str(which): _described(own) for which, own in widths.items()}
    record = {
        "precision": _described(usual) | {"cache_bits": widening.cache_bits, "widened": widened},
        "probes": reference.record(distance, ids.size) | {"max_kl": limit},
    }
    return packer.finish(widening.widened(widths), record, reference.ids)


def _described(widths: Widths) -> dict[str, Any]:
    return {"weight_bits": widths.weights, "operand_bits": widths.activations}


def _skipped(windows: Iterable[tuple[int, int]]) -> list[Placement]:
    try:
        return [Placement(index(first), index(last), None) for first, last in windows]
    except (TypeError, ValueError):
        raise HdccError(f"skip= takes pairs of blocks, as in [(14, 15)], not {windows!r}") from None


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
    if a.side and (programs or own):
        raise HdccError(
            "this model's blocks hand each other more than the residual stream, "
            "so none can be replaced or skipped"
        )
    placed = partial(place, programs, width=a.width, depth=native.depth, taken=own)
    native.placements = placed(name=None)
    native.check_tensors()
    native.placements = [
        mesh if mesh.program is None else mesh._replace(program=_compiled(mesh))
        for mesh in placed(name=name, fingerprint=native.fingerprint)
    ]


def _compiled(mesh: Placement) -> Program:
    """The mesh as a program whose header has its window, whatever it was saved with."""
    program = mesh.program
    if isinstance(program, FloatProgram):
        program = load_mesh(compile_mesh(program.mesh).data)
    name = program.model and public_name(program.model)
    return load_mesh(encode(replace(program.artifact, model=name, blocks=mesh[:2])))


def first_draft(packer: Packer, prompts: list[list[int]]) -> Model:
    """A rough model, calibrated on the prompts alone, to write the text for the real one.

    The floating model could write it too, but only with every block in memory at once.
    """
    native, cache = packer.native, DiskCache(Scratch(packer.scratch))
    ids = laid_end_to_end(prompts, DRAFT_PASSAGES, min(PASSAGE_TOKENS, native.architecture.context))
    return packer.run(quantise_model(native, Plan(error_feedback=False), ids, cache, "Drafting"))


def _passages(packer: Packer, count: int) -> tuple[Ids, Ids]:
    """So many passages to calibrate on, and others to measure on."""
    fitting, scoring = packer.prompts(FITTING, 0), packer.prompts(SCORING, 1)
    draft = first_draft(packer, fitting)
    length = min(PASSAGE_TOKENS, packer.native.architecture.context)
    ids = written_by(draft, fitting, count, length, 0)
    return ids, written_by(draft, scoring, PROBE_PASSAGES, length, 1)
