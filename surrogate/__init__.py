"""Meshes inside real models: attach them, fit them, and measure what they cost.

Each name is imported on first use, so that importing this package loads no framework.
"""

import importlib
from typing import Any

_HOMES = {
    "attach": "patching",
    "load_model": "patching",
    "save_model": "patching",
    "load_host": "hosts",
    "host_of": "hosts",
    "read_articles": "text.reading",
    "fit_draft": "drafting",
    "reuse_draft": "drafting",
    "evaluate": "evaluation",
    "Protocol": "evaluation",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
