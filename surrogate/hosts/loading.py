"""Loading an original model in a host."""

import re
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...compiler.model.checkpoint import CONFIG, MLX_WEIGHTS, Checkpoint, open_checkpoint, read_json
from ...compiler.model.native import NativeModel
from ...compiler.names import public_name, short_name
from ...compiler.scratch import scratch_folder
from ...runtime.errors import HdccError
from ...runtime.files import MANIFEST, PathLike
from .checkpoints import fetch_companions
from .frameworks import choose_host, framework_named, framework_of
from .interface import STORED, Host
from .refusals import not_causal, refusing, unopened
from .staging import stage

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
    revision: str | None = None,
    adapter: PathLike | None = None,
) -> Host:
    """Load a model from a folder or by its Hugging Face name.

    With no `dtype`, a small model runs in float32 and a large one as it is stored. `fast` keeps
    the residual in float32, and takes products in bfloat16 where the hardware gains by it.
    `trust_remote_code` lets a checkpoint run the Python files that come with it. `revision` and
    `adapter` are as for `compile_model`, and an adapter in the model's own folder is merged too.
    """
    if dtype not in (None, STORED, *DTYPES):
        raise HdccError(f"there is no dtype {dtype!r}: choose from {', '.join(DTYPES)}")
    _check_folder(model)
    choose_host(host)  # A missing host is named before any weights are fetched.
    checkpoint = open_checkpoint(model, revision, adapter, _check_head)
    implementation = framework_named(host_for(checkpoint, host)).Host
    stray = set(checkpoint.folder.glob(MLX_WEIGHTS)) - {*checkpoint.weights}
    staged = checkpoint.adapter or (stray and implementation.kind == "mlx")
    # Given a name, mlx-lm would fetch files by rules of its own.
    by_folder = revision or staged or implementation.kind == "mlx"
    source = str(checkpoint.folder) if by_folder else model
    with ExitStack() as stack, refusing(partial(unopened, model, "cannot load the model")):
        if by_folder:
            fetch_companions(checkpoint.name, checkpoint.revision)
        if staged:
            folder = stack.enter_context(scratch_folder()) / (short_name(model) or "model")
            folder.mkdir()
            stage(checkpoint, folder, exact=implementation.kind == "transformers")
            source = str(folder)
        loaded = implementation.load(source, dtype, fast, trust_remote_code)
        # Saving and offloading read the folder again, so it lasts as long as the model.
        weakref.finalize(loaded.model, stack.pop_all().close)
    if staged:
        loaded.name = loaded.model._hdcc_name = public_name(model)
    loaded.revision = checkpoint.revision
    loaded.adapter = public_name(str(checkpoint.adapter)) if checkpoint.adapter else None
    return loaded


def host_for(checkpoint: Checkpoint, host: str | None) -> str | None:
    """The host that must run this checkpoint, or None if any may.

    transformers fails on the forms that are MLX's own, or reads them as another model.
    """
    if not _needs_mlx(checkpoint):
        return host
    if host == "transformers":
        raise HdccError(
            f"MLX saved {checkpoint.name} in a form of its own, which transformers cannot read"
        )
    return host or "mlx"


def _needs_mlx(checkpoint: Checkpoint) -> bool:
    with suppress(HdccError):  # a host may know a model that the compiler does not
        settings = read_json(checkpoint.folder / CONFIG)
        return "quantization" in settings or NativeModel(checkpoint).needs_mlx
    return False


def host_of(model: Any, tokenizer: Any, name: str | None = None) -> Host:
    """The host of a transformers or mlx-lm model that is already loaded."""
    return framework_of(model).Host(model, tokenizer, name)


def _check_head(checkpoint: Checkpoint) -> None:
    """Either framework would give any checkpoint a causal model's head, and drop its own."""
    settings = read_json(checkpoint.folder / CONFIG)
    declared = str((settings.get("architectures") or [""])[0])
    # A model with its own code may give its causal class any name, as ChatGLMModel has.
    own_name = "AutoModelForCausalLM" in (settings.get("auto_map") or {}) and "For" not in declared
    causal = not declared or own_name or CAUSAL_CLASS.fullmatch(declared)
    if not causal or settings.get("is_encoder_decoder"):
        raise not_causal(checkpoint.name, f"is a {declared or 'pair of an encoder and a decoder'}")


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
