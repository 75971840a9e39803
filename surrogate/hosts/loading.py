"""Opening an original model in a host."""

from functools import partial
from pathlib import Path
from typing import Any

from ...runtime.errors import HdccError
from ...runtime.files import MANIFEST
from .frameworks import framework_named, framework_of
from .interface import STORED, Host
from .refusals import refusing, unopened

DTYPES = ("float32", "bfloat16", "float16")


def load_host(
    model: str,
    host: str | None = None,
    *,
    dtype: str | None = None,
    fast: bool = False,
    trust_remote_code: bool = False,
) -> Host:
    """Load a model from a folder or by its Hugging Face name.

    With no `dtype`, a small model runs in float32 and a large one as it is stored. `fast` keeps
    the residual in float32, and takes products in bfloat16 where the hardware gains by it.
    `trust_remote_code` lets a checkpoint run the Python files that come with it.
    """
    if dtype not in (None, STORED, *DTYPES):
        raise HdccError(f"there is no dtype {dtype!r}: choose from {', '.join(DTYPES)}")
    _check_folder(model)
    implementation = framework_named(host).Host
    with refusing(partial(unopened, model, "cannot load the model")):
        return implementation.load(model, dtype, fast, trust_remote_code)


def host_of(model: Any, tokenizer: Any, name: str | None = None) -> Host:
    """The host of a transformers or mlx-lm model that is already loaded."""
    return framework_of(model).Host(model, tokenizer, name)


def _check_folder(model: str) -> None:
    """The frameworks explain these mistakes badly, and unpickle any file that they are given."""
    path = Path(model)
    if path.is_file():
        raise HdccError(f"{model} is a file: a model is a folder, or a Hugging Face name")
    if not path.exists() and (path.is_absolute() or model.startswith((".", "~"))):
        raise HdccError(f"cannot load the model {model}: there is no such folder")
    if (path / MANIFEST).exists():
        raise HdccError(
            f"{model} is already patched: give the original model, and {path / 'meshes'}/*.hdc "
            "as its meshes"
        )
