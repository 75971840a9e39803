"""Swapping a model's blocks for meshes, for good or for the length of a `with` block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np

from ...compiler import Mesh
from ...compiler.mesh.placement import Placement, open_mesh, place
from ...runtime.errors import HdccError
from ..hosts import Host, Window, attached, find_stack, framework_of
from ..hosts.refusals import refusing
from ..hosts.runs import BlockProbe, runs, unsupported
from .checking import checking_swap
from .folder import fill_folder

Model = TypeVar("Model")


def attach(
    model: Model,
    *meshes: Any,
    blocks: Window | Sequence[Window] | None = None,
    name: str | None = None,
    engine: str = "fast",
    threads: int = 1,
) -> Model:
    """Replace windows of a transformers or mlx-lm model with meshes, in place, and free them.

    A mesh is the path of an artifact, the path of a floating `.npz`, or either one loaded.
    `blocks` places meshes that record no window. `name` says which model this is, where its own
    name is missing or misleading. After an error the model is as it was.
    """
    if not meshes:
        raise HdccError("attach needs at least one mesh")
    removed = list(find_stack(model).blocks)
    with ExitStack() as undo:
        _swap(model, meshes, (), blocks, name, engine, threads, undo)
        undo.pop_all()
    removed = [
        old for old, new in zip(removed, find_stack(model).blocks, strict=True) if old is not new
    ]
    framework_of(model).release(removed)
    return model


@contextmanager
def patched(
    model: Model,
    *meshes: Any,
    skip: Sequence[Window] = (),
    blocks: Window | Sequence[Window] | None = None,
    name: str | None = None,
    engine: str = "fast",
    threads: int = 1,
) -> Iterator[Model]:
    """`attach`, keeping the blocks and putting them back. Windows in `skip` are just left out."""
    with ExitStack() as undo:
        _swap(model, meshes, skip, blocks, name, engine, threads, undo)
        yield model


def fingerprint(model: Any) -> list[float]:
    """A few embedding values, by which a mesh knows its model on either host, quantised or not."""
    return _probe(model).fingerprint


def check_saveable(host: Host) -> None:
    """Refuse, before any work, a model that fails the checks of `attach`."""
    weights = {"b": np.ones(host.width)}
    middle = (host.depth - 1) // 2
    with host.running(), patched(host.model, Mesh("bias", weights, 1.0, blocks=(middle, middle))):
        pass


def _swap(
    model: Any,
    meshes: Sequence[Any],
    skip: Sequence[Window],
    blocks: Window | Sequence[Window] | None,
    name: str | None,
    engine: str,
    threads: int,
    undo: ExitStack,
) -> None:
    host = framework_of(model)
    if len(meshes) == 1 and isinstance(meshes[0], list | tuple):
        meshes = meshes[0]
    programs = [open_mesh(mesh, engine, threads) for mesh in meshes]
    probed = _probe(model)
    windows = place(
        programs,
        width=probed.width,
        depth=len(find_stack(model).blocks),
        name=name or host.name_of(model),
        blocks=blocks,
        fingerprint=probed.fingerprint,
        taken=attached(model) + [Placement(first, last, None) for first, last in skip],
    )
    joined = runs(windows)
    with checking_swap(model, joined):
        host.swap(model, joined, probed.extras, undo)
    host.route_saving(model, fill_folder, undo)


def _probe(model: Any) -> BlockProbe:
    with refusing(lambda cause: unsupported(model, f"the model fails to run ({cause})")):
        return framework_of(model).probe(model)
