"""Where a transformers model keeps its blocks and its settings."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.nn import ModuleList

from ..structure import Stack, likeliest_stack


def find_stack(model: Any) -> Stack:
    """A list with one module for each layer, and by preference beside the token embeddings."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    embeddings = model.get_input_embeddings()
    found = [
        Stack(model.get_submodule(path.rpartition(".")[0]), path, module)
        for path, module in model.named_modules()
        if isinstance(module, ModuleList) and len(module) == depth
    ]
    found.sort(key=lambda s: (embeddings not in s.owner.children(), s.path.count(".")))
    return likeliest_stack(model, found)


def setting(model: Any, *names: str) -> Any:
    config = model.config.get_text_config()
    return next((getattr(config, name) for name in names if hasattr(config, name)), None)


def override_method(model: Any, name: str, method: Callable[..., Any], undo: ExitStack) -> None:
    """Give this one model another method, until `undo` is closed."""
    if name not in vars(model):
        undo.callback(vars(model).pop, name)
    vars(model)[name] = method
