"""From a mesh to an artifact: read, calibrate, choose precision, lower, probe."""

from .mesh.definition import Mesh
from .mesh.floating import FloatProgram
from .mesh.pipeline import Compiled, compile_mesh
from .mesh.reader import read_mesh

__all__ = ["Compiled", "FloatProgram", "Mesh", "compile_mesh", "read_mesh"]
