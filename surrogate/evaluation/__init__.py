"""Measuring how far meshes, or a whole compiled model, are from the native model."""

from .protocol import Protocol
from .report import evaluate
from .scores import Replacement, Scores, replacement, score, score_logits
from .statistics import paired, summarise

__all__ = [
    "Protocol",
    "Replacement",
    "Scores",
    "evaluate",
    "paired",
    "replacement",
    "score",
    "score_logits",
    "summarise",
]
