"""From a mesh or a whole model to an artifact: read, calibrate, choose precision, lower, probe."""

from ..runtime.extras import require

require("the compiler", "compile", "numba")

# ruff: noqa: E402
from .compiled import Compiled
from .mesh.definition import Mesh
from .mesh.floating import FloatProgram
from .mesh.pipeline import compile_mesh
from .mesh.reader import read_mesh
from .model.pipeline import compile_model
from .sizing import compile_within

__all__ = [
    "Compiled",
    "FloatProgram",
    "Mesh",
    "compile_mesh",
    "compile_model",
    "compile_within",
    "read_mesh",
]
