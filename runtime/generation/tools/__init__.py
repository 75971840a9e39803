"""Tool calls and reasoning: the prompt that offers them, their grammar, and their parser."""

from .parser import CallArguments, CallStart, Content, Event, Reasoning, ReplyParser
from .turn import Turn, prepare_turn

__all__ = [
    "CallArguments",
    "CallStart",
    "Content",
    "Event",
    "Reasoning",
    "ReplyParser",
    "Turn",
    "prepare_turn",
]
