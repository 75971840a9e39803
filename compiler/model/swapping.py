"""Putting other meshes, or nothing, in the windows of a compiled model, with no second compile."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...runtime import HdccError, Model, Program, load_whole
from ...runtime.format.model_file import ModelFile, Role, Stage, write_model
from .packing import fit_of, temporary_file

Window = tuple[int, int]


def swap_stages(
    model: Model, meshes: Mapping[Window, Program | None], engine: str = "fast"
) -> Model:
    """The model with each mesh in the place of its window's stages. None skips the window.

    Every other stage keeps its bytes. The result is read from a temporary file, and has not been
    probed, so its record has no known answer. A draft mesh is left behind.
    """
    file, order = model.file, list[int | Stage]()
    for given in meshes:
        _check_window(file, given)
    for index, own in enumerate(file.stage_blocks()):
        window = own and next((w for w in meshes if w[0] <= own[0] <= w[1]), None)
        if not (own and window):
            order.append(index)
        elif own[0] == window[0] and (mesh := meshes[window]):
            order.append(Stage(Role.BLOCK, mesh.data))
    stages, record = _Stages(file, order), _record(model, meshes)
    with temporary_file(None) as (output, path):
        write_model(output, stages, model.vocabulary, model.context, record, file.tokens)
        return load_whole(path, engine, model.threads, draft=False, mapped=False)


@dataclass(frozen=True)
class _Stages:
    file: ModelFile
    order: list[int | Stage]
    """Each is a new stage, or the index of one in the file."""

    def __len__(self) -> int:
        return len(self.order)

    def __iter__(self) -> Iterator[Stage]:
        return (self.file.stage(one) if isinstance(one, int) else one for one in self.order)


def _check_window(file: ModelFile, window: Window) -> None:
    spans = [own for own in file.stage_blocks() if own]
    if window[0] not in {first for first, _ in spans} or window[1] not in {end for _, end in spans}:
        raise HdccError("no stages of the model stand for just the blocks {}-{}".format(*window))


def _record(model: Model, meshes: Mapping[Window, Program | None]) -> dict[str, Any]:
    def stays(own: Window) -> bool:
        return not any(first <= own[0] <= last for first, last in meshes)

    record = {k: v for k, v in model.provenance.items() if k not in ("probes", "known_answer")}
    recorded = dict(zip(model.meshes, record.get("meshes", ()), strict=False))
    fits = {own: recorded.get(own, {}) for own in filter(stays, model.meshes)}
    fits |= {window: fit_of(mesh) for window, mesh in meshes.items() if mesh}
    skipped = [*filter(stays, model.skipped), *(w for w, mesh in meshes.items() if not mesh)]
    return record | {
        "windows": sorted(fits),
        "meshes": [fits[window] for window in sorted(fits)],
        "skipped": sorted(skipped),
    }
