"""Where an mlx-lm model keeps its blocks and its settings."""

from typing import Any

from ..structure import Stack, likeliest_stack


def find_stack(model: Any) -> Stack:
    """The list that holds `model.layers`, which may itself be a copy."""
    layers = [id(layer) for layer in getattr(model, "layers", ())]
    found = [
        Stack(module, f"{path}.{key}".lstrip("."), value)
        for path, module in model.named_modules()
        for key, value in module.items()
        if layers and isinstance(value, list) and [id(item) for item in value] == layers
    ]
    return likeliest_stack(model, found)


def setting(model: Any, *names: str) -> Any:
    text_model = getattr(model, "language_model", model)
    settings = vars(getattr(text_model, "args", text_model))
    return next((settings[name] for name in names if name in settings), None)
