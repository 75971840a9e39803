"""Meshes in the place of a model's blocks: attach them, save the result, and open it again."""

from .folder import load_model, load_tokenizer, save_model
from .swap import attach, attached, fingerprint, patched

__all__ = [
    "attach",
    "attached",
    "fingerprint",
    "load_model",
    "load_tokenizer",
    "patched",
    "save_model",
]
