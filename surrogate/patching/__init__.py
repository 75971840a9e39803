"""Meshes in the place of a model's blocks: attach them, save the result, and open it again."""

from ..hosts import attached
from .folder import load_model, load_tokenizer, save_model
from .manifest import record_files, written_files
from .swap import attach, check_saveable, fingerprint, patched

__all__ = [
    "attach",
    "attached",
    "check_saveable",
    "fingerprint",
    "load_model",
    "load_tokenizer",
    "patched",
    "record_files",
    "save_model",
    "written_files",
]
