"""All that is particular to mlx-lm."""

from .generation import continue_text, generation_options
from .host import MlxHost as Host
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
