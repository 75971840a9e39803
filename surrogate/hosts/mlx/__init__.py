"""All that is particular to mlx-lm."""

from .block import run_of
from .calling import trial
from .generation import continue_text, stop_tokens
from .host import MlxHost as Host
from .model import probe, release, swap
from .opening import load, load_tokenizer, placed, reopen
from .saving import SAMPLE_TOKENS, manifest_of, name_of, save, source_of
from .structure import setting, stacks

__all__ = [
    "SAMPLE_TOKENS",
    "Host",
    "continue_text",
    "load",
    "load_tokenizer",
    "manifest_of",
    "name_of",
    "placed",
    "probe",
    "release",
    "reopen",
    "run_of",
    "save",
    "setting",
    "source_of",
    "stacks",
    "stop_tokens",
    "swap",
    "trial",
]
