"""Measuring what replacing a model's blocks costs, against controls, on held-out text."""

from .protocol import Protocol
from .report import evaluate
from .scores import Replacement, Scores, score
from .statistics import paired, summarise

__all__ = ["Protocol", "Replacement", "Scores", "evaluate", "paired", "score", "summarise"]
