"""Putting meshes in the place of an mlx-lm model's blocks."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from ....compiler.mesh.placement import PROBE_TOKENS
from ..runs import BlockProbe, ProbeDone, Run, unsupported
from .block import StandIn, run_of, with_async_eval
from .cache import ATTACHED, MeshCache, to_numpy
from .calling import diverted
from .structure import find_stack


def probe(model: Any) -> BlockProbe:
    blocks, cache = find_stack(model).blocks, _one_cache_each(model)
    calls: list[Any] = []

    def stop(block: Any, /, *args: Any, **kwargs: Any) -> None:
        calls.extend([args, block(*args, **kwargs)])
        raise ProbeDone

    with diverted(blocks, 0, stop), suppress(ProbeDone):
        model(mx.array([PROBE_TOKENS]), cache=cache)
    arguments, output = calls
    if not (isinstance(output, mx.array) and output.ndim == 3 and arguments):
        raise unsupported(model, "they hand on more than one hidden state")
    return BlockProbe.of(to_numpy(arguments[0])[0])


def swap(model: Any, runs: Sequence[Run], extras: int | None, undo: ExitStack) -> None:
    blocks, state = find_stack(model).blocks, vars(model)
    _one_cache_each(model)
    for run in runs:
        ATTACHED[run.key] = run
        for index in range(run.first, run.last + 1):
            undo.callback(blocks.__setitem__, index, blocks[index])
            blocks[index] = StandIn(blocks[index], index, run)
    for run in runs:
        # The first block gives the device a little work at once, and the fourth gives it plenty.
        for block in blocks[run.last + 1 : run.last + 5 : 3] if run.program else ():
            if not run_of(block):
                kind: Any = type(block)
                undo.callback(object.__setattr__, block, "__class__", kind)
                object.__setattr__(block, "__class__", with_async_eval(kind))
    # mlx-lm honours `max_kv_size` only for a model with no `make_cache`, so such a model gets none.
    # Its stand-ins adopt mlx-lm's own caches when they first meet them.
    if hasattr(type(model), "make_cache") and "make_cache" not in state:
        undo.callback(state.pop, "make_cache")
        state["make_cache"] = partial(_make_cache, model)


def release(blocks: list[Any]) -> None:
    blocks.clear()
    mx.clear_cache()


def _one_cache_each(model: Any) -> list[Any]:
    caches = make_prompt_cache(model)
    if len(caches) != len(model.layers):
        raise unsupported(model, "some share keys and values, or have no cache of their own")
    return caches


def _make_cache(model: Any, *args: Any, **kwargs: Any) -> list[Any]:
    caches = type(model).make_cache(model, *args, **kwargs)
    truncatable = all(cache.is_trimmable() for cache in caches)
    return [
        MeshCache(cache, run, truncatable) if (run := run_of(block)) else cache
        for block, cache in zip(model.layers, caches, strict=True)
    ]
