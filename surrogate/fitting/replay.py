"""Saving a mesh, and checking the file that was saved."""

from typing import Any

import numpy as np

from ...compiler import FloatProgram, Mesh, read_mesh
from ...runtime.errors import HdccError
from ...runtime.files import PathLike


def save_and_replay(mesh: Mesh, path: PathLike) -> dict[str, Any]:
    """The saved mesh must give the same bits on its samples, whatever the later tokens are."""
    if mesh.samples is None:
        raise HdccError("the mesh has no samples to replay")
    mesh.save(path)
    saved, x = FloatProgram(read_mesh(path)), mesh.samples
    y, half = saved(x), (x.shape[1] + 1) // 2
    if not np.array_equal(y, FloatProgram(mesh)(x)):
        raise HdccError(f"{path} does not replay the fitted mesh, which is a fault in hdcc")
    other_future = np.concatenate([x[:, :half], -x[::-1, half:] / 2], axis=1)
    if not np.array_equal(saved(other_future)[:, :half], y[:, :half]):
        raise HdccError(f"an output of {path} depends on later tokens, which is a fault in hdcc")
    return {"path": str(path), "replayed_tokens": x[..., 0].size, "causal_tokens": len(x) * half}
