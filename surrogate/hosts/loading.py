"""Loading an original model in a host."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...compiler.model.checkpoint import SETTINGS, find_checkpoint, read_json
from ...compiler.model.native import NativeModel, compilable_checkpoint
from ...runtime.errors import HdccError
from ...runtime.files import MANIFEST
from .frameworks import framework_named, framework_of
from .interface import STORED, Host
from .refusals import not_causal, refusing, unopened

CAUSAL_CLASS = re.compile(
    r".*(CausalLM|LMHead|ForConditionalGeneration|ForMultimodalLM|Text2Text).*"
)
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
    _check_head(model)
    implementation = framework_named(host_for(model, host)).Host
    with refusing(partial(unopened, model, "cannot load the model")):
        return implementation.load(model, dtype, fast, trust_remote_code)


def host_for(model: str, host: str | None) -> str | None:
    """The host that must run this checkpoint, or None if any may.

    transformers fails on the forms that are MLX's own, or reads them as another model.
    """
    if not _needs_mlx(model):
        return host
    if host == "transformers":
        raise HdccError(f"MLX saved {model} in a form of its own, which transformers cannot read")
    return host or "mlx"


def _needs_mlx(model: str) -> bool:
    with suppress(HdccError):  # a host may know a model that the compiler does not
        settings = read_json(find_checkpoint(model, SETTINGS) / "config.json")
        return "quantization" in settings or NativeModel(compilable_checkpoint(model)).needs_mlx
    return False


def host_of(model: Any, tokenizer: Any, name: str | None = None) -> Host:
    """The host of a transformers or mlx-lm model that is already loaded."""
    return framework_of(model).Host(model, tokenizer, name)


def _check_head(model: str) -> None:
    """Either framework would give any checkpoint a causal model's head, and drop its own."""
    settings = read_json(find_checkpoint(model, SETTINGS) / "config.json")
    declared = str((settings.get("architectures") or [""])[0])
    # A model with its own code may give its causal class any name, as ChatGLMModel has.
    own_name = "AutoModelForCausalLM" in (settings.get("auto_map") or {}) and "For" not in declared
    causal = not declared or own_name or CAUSAL_CLASS.fullmatch(declared)
    if not causal or settings.get("is_encoder_decoder"):
        raise not_causal(model, f"is a {declared or 'pair of an encoder and a decoder'}")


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
