"""Load and run meshes and whole models. Importing this loads neither numba nor a framework."""

from .bound import BoundCall
from .chain import Chain
from .errors import ArtifactError, ContextError, HdccError, InputError
from .fast.native import kernel_sets
from .loading import load, load_mesh, load_whole
from .model import Model
from .model_stream import ModelStream
from .program import Program
from .stream import Stream
from .text.chat import Chat

__all__ = [
    "ArtifactError",
    "BoundCall",
    "Chain",
    "Chat",
    "ContextError",
    "HdccError",
    "InputError",
    "Model",
    "ModelStream",
    "Program",
    "Stream",
    "kernel_sets",
    "load",
    "load_mesh",
    "load_whole",
]
