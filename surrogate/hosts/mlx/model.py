"""Patching, saving and opening an mlx-lm model."""

import dataclasses
import inspect
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import utils
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from ....runtime.errors import HdccError
from ...patching.manifest import Manifest, write_meshes
from ...patching.windows import PROBE_TOKENS, Anatomy, ProbeDone, Run, unsupported
from ..structure import find_stack
from .block import StandIn, hastened
from .cache import ATTACHED, MeshCache, to_numpy


def name_of(model: Any) -> str | None:
    """mlx-lm records no name, so only a model from `load_model` has one."""
    return getattr(model, "_hdcc_name", None)


def run_of(block: Any) -> Run | None:
    return block.run if isinstance(block, StandIn) else None


def probe(model: Any) -> Anatomy:
    blocks, cache = find_stack(model).blocks, make_prompt_cache(model)
    if len(cache) != len(blocks):
        raise unsupported(model, "some share keys and values, or have no cache of their own")
    first = blocks[0]
    calls: list[Any] = []

    class Watcher:
        def __getattr__(self, name: str) -> Any:
            return getattr(first, name)

        def __call__(self, *args: Any, **kwargs: Any) -> None:
            calls.extend([args, first(*args, **kwargs)])
            raise ProbeDone

    blocks[0] = Watcher()
    try:
        with suppress(ProbeDone):
            model(mx.array([PROBE_TOKENS]), cache=cache)
    finally:
        blocks[0] = first
    arguments, output = calls
    if not (isinstance(output, mx.array) and output.ndim == 3 and arguments):
        raise unsupported(model, "they hand on more than one hidden state")
    return Anatomy.of(to_numpy(arguments[0])[0])


def swap(model: Any, runs: Sequence[Run], extras: int | None, undo: ExitStack | None) -> None:
    blocks, state = find_stack(model).blocks, vars(model)
    for run in runs:
        ATTACHED[run.key] = run
        for index in range(run.first, run.last + 1):
            if undo is not None:
                undo.callback(blocks.__setitem__, index, blocks[index])
            blocks[index] = StandIn(blocks[index], index, run)
    for run in runs:
        # The first block gives the device a little work at once, and the fourth gives it plenty.
        for block in blocks[run.last + 1 : run.last + 5 : 3] if run.program else ():
            if not run_of(block):
                kind: Any = type(block)
                if undo is not None:
                    undo.callback(object.__setattr__, block, "__class__", kind)
                object.__setattr__(block, "__class__", hastened(kind))
    if undo is None:
        mx.clear_cache()
    elif "make_cache" not in state:
        undo.callback(state.pop, "make_cache")
    state["make_cache"] = _CacheMaker(model)


def save(model: Any, folder: Path, tokenizer: Any) -> None:
    found = dict.fromkeys(map(run_of, model.layers))
    windows = [window for run in found if run for window in run.windows]
    write_meshes(folder, windows, "mlx", name_of(model) or windows[0].program.model, None)
    config = {k: v for k, v in dataclasses.asdict(model.args).items() if v is not None}
    quantised = {
        path: {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
        for path, module in model.named_modules()
        if "scales" in module
    }
    if quantised:
        config["quantization"] = next(iter(quantised.values())) | quantised
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        if stops := getattr(tokenizer, "eos_token_ids", None):
            config["eos_token_id"] = [stops] if isinstance(stops, int) else sorted(stops)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")


def load(folder: Path, manifest: Manifest, runs: Sequence[Run], options: dict[str, Any]) -> Any:
    def classes(config: dict[str, Any]) -> Any:
        native, arguments = utils._get_classes(config)

        def build(settings: Any) -> Any:
            """Weights are lazy, so those of the replaced blocks are never made."""
            model = native(settings)
            swap(model, runs, None, None)
            return model

        return build, arguments

    try:
        model, _ = utils.load_model(folder, get_model_classes=classes, **options)
    except (ValueError, RuntimeError) as error:
        raise HdccError(f"mlx-lm cannot open {folder}: {str(error).splitlines()[0]}") from error
    model._hdcc_name = manifest.model
    return model


def load_tokenizer(folder: Path) -> Any:
    return utils.load_tokenizer(folder, eos_token_ids=utils.load_config(folder).get("eos_token_id"))


class _CacheMaker:
    """A patched model's `make_cache`."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, **options: Any) -> list[Any]:
        model = self.model
        if hasattr(type(model), "make_cache"):
            caches = type(model).make_cache(model, **options)
        else:
            # `make_prompt_cache` honours `max_kv_size` only for models with no `make_cache`, and
            # does not pass it on. This model had none, so its limit has to be read from the caller.
            caller: Any = inspect.currentframe()
            limit = caller.f_back.f_locals.get("max_kv_size")
            caches = [RotatingKVCache(limit, keep=4) if limit else KVCache() for _ in model.layers]
        truncatable = all(cache.is_trimmable() for cache in caches)
        return [
            MeshCache(cache, run, truncatable) if (run := run_of(block)) else cache
            for block, cache in zip(model.layers, caches, strict=True)
        ]
