"""Fitting meshes to a model's windows, choosing windows, and explaining a mesh's error."""

from ..evaluation import replacement
from .diagnosis import diagnose
from .gradient_check import GradientError
from .judging import Fitted
from .outputs import Training
from .recipes import Recipe, fit, refine, tune
from .replay import save_and_replay
from .scanning import Scanned, scan
from .store import Store
from .texts import Source, Split, split_text

__all__ = [
    "Fitted",
    "GradientError",
    "Recipe",
    "Scanned",
    "Source",
    "Split",
    "Store",
    "Training",
    "diagnose",
    "fit",
    "refine",
    "replacement",
    "save_and_replay",
    "scan",
    "split_text",
    "tune",
]
