"""The frameworks that run a model, behind the one interface that fitting and evaluation use."""

from ...compiler.names import public_name
from .arrays import Tokens
from .frameworks import (
    attached,
    choose_host,
    context_of,
    find_stack,
    framework_named,
    framework_of,
    has_host,
)
from .interface import SMALL_MODEL, STORED, Host
from .loading import host_for, host_of, load_host
from .mlps import has_neurons, watching_neurons
from .passes import Pass
from .structure import Stack, Window
from .tokenizing import ChatRefused, CheckpointTokenizer, ModelTokenizer

__all__ = [
    "SMALL_MODEL",
    "STORED",
    "ChatRefused",
    "CheckpointTokenizer",
    "Host",
    "ModelTokenizer",
    "Pass",
    "Stack",
    "Tokens",
    "Window",
    "attached",
    "choose_host",
    "context_of",
    "find_stack",
    "framework_named",
    "framework_of",
    "has_host",
    "has_neurons",
    "host_for",
    "host_of",
    "load_host",
    "public_name",
    "watching_neurons",
]
