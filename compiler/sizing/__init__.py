"""The best model that fits in a size: survey what each row's error costs, plan the bits, round."""

from .pipeline import Gate, OwnText, Sizer, compile_within
from .sizes import parse_size

__all__ = ["Gate", "OwnText", "Sizer", "compile_within", "parse_size"]
