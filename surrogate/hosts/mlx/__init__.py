"""All that is particular to mlx-lm."""

from .block import run_of
from .calling import trial
from .generation import continue_text
from .host import MlxHost as Host
from .loading import load, load_tokenizer, placed, reopen
from .model import probe, release, swap
from .saving import SAMPLE_TOKENS, manifest_of, name_of, route_saving, save, source_of
from .structure import find_stack, setting

__all__ = [
    "SAMPLE_TOKENS",
    "Host",
    "continue_text",
    "find_stack",
    "load",
    "load_tokenizer",
    "manifest_of",
    "name_of",
    "placed",
    "probe",
    "release",
    "reopen",
    "route_saving",
    "run_of",
    "save",
    "setting",
    "source_of",
    "swap",
    "trial",
]
