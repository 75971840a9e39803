"""Fitting a draft mesh to a compiled model, with no framework and no checkpoint."""

from .pipeline import fit_draft, reuse_draft

__all__ = ["fit_draft", "reuse_draft"]
