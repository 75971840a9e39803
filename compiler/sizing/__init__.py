"""The best model that fits in a size: measure each row's sensitivity, and plan its bits."""

from .pipeline import OwnText, Sizer, compile_within, predicted_size
from .search import Gate
from .sizes import parse_size

__all__ = ["Gate", "OwnText", "Sizer", "compile_within", "parse_size", "predicted_size"]
