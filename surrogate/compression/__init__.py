"""From a model to a smaller one: choose windows, fit and tune their meshes, freeze, evaluate."""

from .pipeline import Job, compress, estimate
from .request import Request

__all__ = ["Job", "Request", "compress", "estimate"]
