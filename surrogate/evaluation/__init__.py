"""Measuring what replacing a model's blocks costs, against controls, on held-out text."""

from .scores import Replacement, Scores, score
from .statistics import paired, summarise

__all__ = ["Replacement", "Scores", "paired", "score", "summarise"]
