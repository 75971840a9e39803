"""Which class a transformers checkpoint is built with: the library's, or one from its own files."""

from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from ..refusals import untrusted

AUTO = "AutoModelForCausalLM"


def auto_class(config: Any, name: str, trusted: bool) -> Any:
    """The loader of an original model: of all of it, if it has a vision tower as well."""
    declared, code = (config.architectures or [None])[0], getattr(config, "auto_map", None) or {}
    if AUTO in code:
        # Code that brings its own configuration class predates the library's support for the
        # family. Any other code was written to differ from the library's.
        library = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        if not (trusted or ("AutoConfig" in code and code[AUTO].rpartition(".")[2] == library)):
            raise untrusted(name)
    elif declared and declared == modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(
        config.model_type
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def has_own_code(model: Any) -> bool:
    return bool(type(model).__module__.startswith("transformers_modules"))


def own_class(config: Any, folder: str) -> Any:
    """The model's class from the Python files in `folder`, where saving it will find them."""
    auto = next(
        name for name in (AUTO, *config.auto_map) if name in config.auto_map and "Model" in name
    )
    found: Any = get_class_from_dynamic_module(config.auto_map[auto], folder)
    found.register_for_auto_class(auto)
    return transformers.models.auto.auto_factory.add_generation_mixin_to_remote_model(found)
