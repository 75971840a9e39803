"""Load, run and stream compiled meshes. Importing this loads neither numba nor a framework."""

from .bound import BoundCall
from .chain import Chain
from .errors import ArtifactError, HdccError, InputError
from .fast.native import kernel_sets
from .program import Program, load
from .stream import Stream

__all__ = [
    "ArtifactError",
    "BoundCall",
    "Chain",
    "HdccError",
    "InputError",
    "Program",
    "Stream",
    "kernel_sets",
    "load",
]
