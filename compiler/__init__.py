"""From a mesh to an artifact: read, calibrate, choose precision, lower, probe."""

from .floating import FloatProgram
from .mesh import Mesh
from .pipeline import Compiled, compile_mesh
from .reader import read_mesh

__all__ = ["Compiled", "FloatProgram", "Mesh", "compile_mesh", "read_mesh"]
