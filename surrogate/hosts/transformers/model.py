"""Patching, saving and opening a transformers model."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.cache_utils import Cache

from ....runtime.errors import HdccError
from ....runtime.files import PathLike
from ...patching.manifest import Manifest, has_tokenizer, write_meshes
from ...patching.windows import PROBE_TOKENS, Anatomy, Placement, ProbeDone, Run, unsupported
from ..structure import find_stack
from .block import StandIn, hollow

VARIANT = "hdcc"
"""The weights are `model.hdcc.safetensors`. Under the usual name, `from_pretrained` would open the
folder too, and fill the missing blocks with random weights."""

LARGEST_FILE = "2GB"
"""An offloaded model's weights pass through memory one file at a time."""


def name_of(model: Any) -> str | None:
    return vars(model).get("_hdcc_name", model.name_or_path) or None


def run_of(block: Any) -> Run | None:
    stand_in = getattr(block, "mesh", None)
    return stand_in.run if isinstance(stand_in, StandIn) else None


def probe(model: Any) -> Anatomy:
    calls: list[Any] = []

    def stop(block: Any, args: Any, kwargs: Any, output: Any) -> None:
        calls.extend([[*args, *kwargs.values()], output])
        raise ProbeDone

    weight = model.get_input_embeddings().weight
    tokens = torch.tensor([PROBE_TOKENS], device="cpu" if weight.is_meta else weight.device)
    hook = find_stack(model).blocks[0].register_forward_hook(stop, with_kwargs=True)
    training = [module for module in model.modules() if module.training]
    with hook, torch.no_grad(), suppress(ProbeDone), ExitStack() as undo:
        for module in training:
            module.training = False
            undo.callback(setattr, module, "training", True)
        model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=True)

    arguments, output = calls
    extras = output[1:] if isinstance(output, tuple) else None
    # Attention weights, with four axes, are only there to be reported.
    if arguments[0].ndim != 3 or any(
        e is not None and getattr(e, "ndim", 0) != 4 for e in extras or ()
    ):
        raise unsupported(model, "they hand on more than one hidden state")
    if not any(isinstance(argument, Cache) for argument in arguments):
        raise unsupported(model, "they do not use transformers' Cache")
    states = arguments[0].float().numpy(force=True)
    return Anatomy.of(states, None if extras is None else len(extras))


def swap(model: Any, runs: Sequence[Run], extras: int | None, undo: ExitStack | None) -> None:
    config = model.config.get_text_config()
    _check_unshared(model, config, runs)
    stack = find_stack(model)
    for run in runs:
        for index in range(run.first, run.last + 1):
            block = stack.blocks[index]
            stack.blocks[index] = hollow(block, StandIn(block, index, run, runs, extras, config))
            if undo is None:
                _release_offloaded(block)
            else:
                undo.callback(stack.blocks.__setitem__, index, block)
    state = vars(model)
    state.pop("_cache", None)  # `generate` keeps a static cache for its next call.
    if undo is not None:
        undo.callback(state.pop, "_cache", None)
        if "save_pretrained" not in state:
            undo.callback(state.pop, "save_pretrained")
    state["save_pretrained"] = _Saver(model)


def save(model: Any, folder: Path, tokenizer: Any) -> None:
    model.save_pretrained(folder, max_shard_size=LARGEST_FILE)
    if tokenizer is None and _has_tokenizer(model.name_or_path):
        tokenizer = load_tokenizer(model.name_or_path)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def load(folder: Path, manifest: Manifest, runs: Sequence[Run], options: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    native = getattr(transformers, (config.architectures or [""])[0], None)
    if native is None or manifest.host != "transformers":
        raise HdccError(f"transformers cannot open {folder}, which was saved from {manifest.host}")

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        """Runs on the meta device, so the replaced blocks never have storage."""
        self.__class__ = native
        native.__init__(self, *args, **kwargs)
        swap(self, runs, manifest.extras, None)

    loader: Any = type(
        native.__name__, (native,), {"__init__": build, "__module__": native.__module__}
    )
    try:
        model, report = loader.from_pretrained(
            folder, variant=VARIANT, output_loading_info=True, **options
        )
    except SafetensorError as error:
        raise HdccError(f"transformers cannot open {folder}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise HdccError(f"{folder} lacks {len(missing)} weights, starting with {missing[0]}")
    model._hdcc_name = manifest.model
    return model


def load_tokenizer(folder: PathLike) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder)


class _Saver:
    """A patched model's `save_pretrained`, which writes the meshes too."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, save_directory: PathLike, *args: Any, **kwargs: Any) -> None:
        model = self.model
        stand_in = next(block.mesh for block in find_stack(model).blocks if run_of(block))
        windows: list[Placement] = [window for run in stand_in.runs for window in run.windows]
        write_meshes(Path(save_directory), windows, "transformers", name_of(model), stand_in.extras)
        type(model).save_pretrained(model, save_directory, *args, **kwargs | {"variant": VARIANT})


def _has_tokenizer(source: str) -> bool:
    """Without files to read, transformers makes up a tokenizer with no vocabulary."""
    on_hub = not Path(source).is_absolute() and not Path(source).exists()
    return bool(source) and (on_hub or has_tokenizer(Path(source)))


def _check_unshared(model: Any, config: Any, runs: Sequence[Run]) -> None:
    """Some models' last blocks attend with the keys and values of the last ones before them."""
    if not (shared := getattr(config, "num_kv_shared_layers", 0)):
        return
    kinds, boundary = config.layer_types, config.num_hidden_layers - shared
    latest = {kind: index for index, kind in enumerate(kinds[:boundary])}
    donor = min(latest[kind] for kind in kinds[boundary:])
    for run in runs:
        if run.last >= donor:
            raise unsupported(
                model, f"from block {donor} on they share keys and values, and {run} reach that far"
            )


def _release_offloaded(block: torch.nn.Module) -> None:
    """Weights that accelerate keeps on the CPU are in a table of its own, not in the block."""
    for module in block.modules():
        view = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
        if view is not None:
            table = getattr(view.dataset, "state_dict", view.dataset) or {}
            for key in [key for key in table if key.startswith(view.prefix)]:
                del table[key]
