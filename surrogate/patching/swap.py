"""Swapping a model's blocks for meshes, for good or for the length of a `with` block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from ...runtime.errors import HdccError
from ..hosts import Window, find_stack, framework_of
from .windows import Placement, open_mesh, place, runs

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
    _swap(model, meshes, (), blocks, name, engine, threads, undo=None)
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
    values: list[float] = framework_of(model).probe(model).fingerprint
    return values


def attached(model: Any) -> list[Placement]:
    """The windows of `model` that are replaced, in order."""
    host = framework_of(model)
    found = dict.fromkeys(map(host.run_of, find_stack(model).blocks))
    return [window for run in found if run for window in run.windows]


def _swap(
    model: Any,
    meshes: Sequence[Any],
    skip: Sequence[Window],
    blocks: Window | Sequence[Window] | None,
    name: str | None,
    engine: str,
    threads: int,
    undo: ExitStack | None,
) -> None:
    host = framework_of(model)
    if len(meshes) == 1 and isinstance(meshes[0], list | tuple):
        meshes = meshes[0]
    programs = [open_mesh(mesh, engine, threads) for mesh in meshes]
    anatomy = host.probe(model)
    windows = place(
        programs,
        width=anatomy.width,
        depth=len(find_stack(model).blocks),
        name=name or host.name_of(model),
        blocks=blocks,
        fingerprint=anatomy.fingerprint,
        taken=attached(model) + [Placement(first, last, None) for first, last in skip],
    )
    host.swap(model, runs(windows), anatomy.extras, undo)
