"""Putting meshes in the place of a transformers model's blocks."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn

import torch
from transformers.cache_utils import Cache

from ....compiler.mesh.placement import PROBE_TOKENS
from ....runtime.errors import HdccError
from ..runs import BlockProbe, ProbeDone, Run, unsupported
from .block import StandIn, hollow
from .calling import as_input, inferring
from .structure import find_stack, override_method

PAGED = ("generate_batch", "init_continuous_batching", "continuous_batching_context_manager")
"""These keep every sequence in one paged cache, which has no place for a mesh's state."""


def probe(model: Any) -> BlockProbe:
    calls: list[Any] = []

    def stop(block: Any, args: Any, kwargs: Any, output: Any) -> None:
        calls.extend([[*args, *kwargs.values()], output])
        raise ProbeDone

    tokens = as_input(model, PROBE_TOKENS)
    hook = find_stack(model).blocks[0].register_forward_hook(stop, with_kwargs=True)
    with hook, inferring(model), suppress(ProbeDone):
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
    return BlockProbe.of(states, None if extras is None else len(extras))


def swap(model: Any, runs: Sequence[Run], extras: int | None, undo: ExitStack) -> None:
    _check_unshared(model, model.config.get_text_config(), runs)
    blocks = find_stack(model).blocks
    for run in runs:
        for index in range(run.first, run.last + 1):
            undo.callback(blocks.__setitem__, index, blocks[index])
            blocks[index] = hollow(blocks[index], StandIn(model, index, run, runs, extras))
    state = vars(model)
    state.pop("_cache", None)  # `generate` keeps a static cache for its next call.
    undo.callback(state.pop, "_cache", None)
    for name in PAGED:
        override_method(model, name, partial(_refuse_paging, name), undo)


def release(blocks: list[Any]) -> None:
    """Weights that accelerate keeps on the CPU are in a table of its own, not in the block."""
    for module in (module for block in blocks for module in block.modules()):
        view = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
        if view is not None:
            table = getattr(view.dataset, "state_dict", view.dataset) or {}
            for key in [key for key in table if key.startswith(view.prefix)]:
                del table[key]


def _refuse_paging(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise HdccError(f"a patched model has no paged cache, which {name} needs: use generate")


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
