"""Finding a model's blocks from its structure, with no list of model names."""

from dataclasses import dataclass
from typing import Any

from ...runtime.errors import HdccError


@dataclass(frozen=True)
class Stack:
    owner: Any
    """The module whose forward pass loops over the blocks."""
    path: str
    """The list's dotted name, which starts the name of every block's weights."""
    blocks: Any
    """The model's own list: assigning to an item changes the model."""


def framework_of(model: Any) -> str:
    """`transformers` or `mlx`."""
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "mlx" in packages:
        return "mlx"
    if "torch" in packages and hasattr(model, "config"):
        return "transformers"
    raise HdccError(f"a {type(model).__name__} is neither a transformers nor an mlx-lm model")


def find_stack(model: Any) -> Stack:
    stacks = _mlx_stacks(model) if framework_of(model) == "mlx" else _torch_stacks(model)
    if not stacks:
        raise HdccError(f"{type(model).__name__} has no single list of decoder blocks")
    return stacks[0]


def _torch_stacks(model: Any) -> list[Stack]:
    """Lists as long as the text model is deep; first those beside its token embeddings."""
    from torch.nn import ModuleList

    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    embeddings = model.get_input_embeddings()
    stacks = [
        Stack(model.get_submodule(path.rpartition(".")[0]), path, module)
        for path, module in model.named_modules()
        if isinstance(module, ModuleList) and len(module) == depth
    ]
    return sorted(stacks, key=lambda s: (embeddings not in s.owner.children(), s.path.count(".")))


def _mlx_stacks(model: Any) -> list[Stack]:
    """The list that holds `model.layers`, which may itself be a copy."""
    layers = [id(layer) for layer in getattr(model, "layers", ())]
    return [
        Stack(module, f"{path}.{key}".lstrip("."), value)
        for path, module in model.named_modules()
        for key, value in module.items()
        if layers and isinstance(value, list) and [id(item) for item in value] == layers
    ]
