"""The best model that fits in a size: survey what each row's error costs, plan, round."""

from .pipeline import OwnText, Sizer, compile_within, predicted_size
from .search import Gate
from .sizes import parse_size

__all__ = ["Gate", "OwnText", "Sizer", "compile_within", "parse_size", "predicted_size"]
