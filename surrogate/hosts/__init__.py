"""The frameworks that run a model, behind the one interface that fitting and evaluation use."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ...runtime.errors import HdccError
from ...runtime.extras import missing
from .interface import STORED, Capture, Host, Pass, Window
from .structure import Stack, find_stack, framework_of

__all__ = [
    "STORED",
    "Capture",
    "Host",
    "Pass",
    "Stack",
    "Window",
    "choose_host",
    "find_stack",
    "framework_of",
    "host_of",
    "load_host",
]

_NEEDS = {"transformers": ("torch", "transformers", "accelerate"), "mlx": ("mlx", "mlx_lm")}
DTYPES = ("float32", "bfloat16", "float16")


def choose_host(host: str | None = None) -> str:
    """`host` if it is installed. With none named: MLX on a Mac, and transformers elsewhere."""
    if host is not None and host not in _NEEDS:
        raise HdccError(f"there is no host {host!r}: choose transformers or mlx")
    wanted = [host] if host else sorted(_NEEDS, reverse=sys.platform != "darwin")
    for name in wanted:
        if all(importlib.util.find_spec(module) for module in _NEEDS[name]):
            return name
    raise missing("running a model", *wanted)


def load_host(
    model: str, host: str | None = None, *, dtype: str | None = None, fast: bool = False
) -> Host:
    """Load a model from a folder or by its Hugging Face name.

    With no `dtype`, a small model runs in float32 and a large one as it is stored. `fast` keeps
    the residual in float32, and takes products in bfloat16 where the hardware gains by it.
    """
    if dtype not in (None, STORED, *DTYPES):
        raise HdccError(f"there is no dtype {dtype!r}: choose from {', '.join(DTYPES)}")
    _check_folder(model)
    implementation = _implementation(choose_host(host))
    try:
        return implementation.load(model, dtype, fast)
    except HdccError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise HdccError(f"cannot load the model {model}: {error}") from error


def host_of(model: Any, tokenizer: Any, name: str | None = None) -> Host:
    """The host of a transformers or mlx-lm model that is already loaded."""
    return _implementation(framework_of(model))(model, tokenizer, name)


def _check_folder(model: str) -> None:
    """The frameworks explain these mistakes badly, and unpickle any file that they are given."""
    path = Path(model)
    if path.is_file():
        raise HdccError(f"{model} is a file: a model is a folder, or a Hugging Face name")
    if not path.exists() and (path.is_absolute() or model.startswith((".", "~"))):
        raise HdccError(f"cannot load the model {model}: there is no such folder")
    if (path / "hdcc.json").exists():
        raise HdccError(
            f"{model} is already patched: give the original model, and {path / 'meshes'}/*.hdc "
            "as its meshes"
        )


def _implementation(host: str) -> type[Host]:
    if host == "mlx":
        from .mlx.host import MlxHost

        return MlxHost
    from .transformers.host import TransformersHost

    return TransformersHost
