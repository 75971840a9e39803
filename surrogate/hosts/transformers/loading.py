"""Loading a saved, patched transformers model."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from ....runtime.errors import HdccError
from ..manifest import HostManifest
from ..refusals import untrusted
from ..runs import Run
from .classes import AUTO, own_class
from .model import swap
from .offloading import placed
from .saving import VARIANT


def load(folder: Path, manifest: HostManifest, runs: Sequence[Run], options: dict[str, Any]) -> Any:
    if manifest.host != "transformers":
        raise HdccError(f"transformers cannot open {folder}, which was saved from {manifest.host}")
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    trusted = bool(options.pop("trust_remote_code", False))
    own_code = manifest.own_code
    if own_code is None:  # Such a folder has the file only if the saved model came from it.
        settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        module = settings.get("auto_map", {}).get(AUTO, "").rpartition(".")[0]
        own_code = (folder / f"{module}.py").is_file()
    if own_code and not trusted:
        raise untrusted(folder)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=own_code)
    name = (config.architectures or [""])[0]
    native = own_class(config, str(folder)) if own_code else getattr(transformers, name, None)
    if native is None:
        raise HdccError(f"transformers has no class {name}, so it cannot open this model")

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        """Runs on the meta device, so the replaced blocks never have storage."""
        self.__class__ = native
        native.__init__(self, *args, **kwargs)
        swap(self, runs, manifest.extras, ExitStack())

    loader: Any = type(
        native.__name__, (native,), {"__init__": build, "__module__": native.__module__}
    )
    if hasattr(config, "transformers_weights"):
        options = {"transformers_weights": None} | options
    model, report = loader.from_pretrained(
        folder, variant=VARIANT, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise HdccError(f"{folder} lacks {len(missing)} weights, starting with {missing[0]}")
    model._hdcc_name = manifest.model
    return model


def reopen(folder: Path, manifest: HostManifest, runs: Sequence[Run], model: Any) -> Any:
    """What does not fit beside `model` stays on disk."""
    same = {"trust_remote_code": True, "attn_implementation": model.config._attn_implementation}
    reload = partial(load, folder, manifest, runs)
    return placed(lambda **places: reload(same | places), model.get_memory_footprint())


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
