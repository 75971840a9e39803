"""All that is particular to transformers and torch."""

from .generation import continue_text, generation_options
from .host import TransformersHost as Host
from .model import load, load_tokenizer, name_of, probe, run_of, save, swap
from .structure import setting, stacks

__all__ = [
    "Host",
    "continue_text",
    "generation_options",
    "load",
    "load_tokenizer",
    "name_of",
    "probe",
    "run_of",
    "save",
    "setting",
    "stacks",
    "swap",
]
