"""Where a transformers model keeps its blocks and its settings."""

from typing import Any

from torch.nn import ModuleList

from ..structure import Stack


def stacks(model: Any) -> list[Stack]:
    """Lists as long as the text model is deep; first those beside its token embeddings."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    embeddings = model.get_input_embeddings()
    found = [
        Stack(model.get_submodule(path.rpartition(".")[0]), path, module)
        for path, module in model.named_modules()
        if isinstance(module, ModuleList) and len(module) == depth
    ]
    return sorted(found, key=lambda s: (embeddings not in s.owner.children(), s.path.count(".")))


def setting(model: Any, *names: str) -> Any:
    config = model.config.get_text_config()
    return next((getattr(config, name) for name in names if hasattr(config, name)), None)
