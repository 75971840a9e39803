"""From a model to a smaller one, with its report: compiled to a size, or patched with meshes."""

from .job import Job, Size
from .pipeline import compress, estimate
from .request import Request

__all__ = ["Job", "Request", "Size", "compress", "estimate"]
