"""Calling an mlx-lm model on a few tokens, and listening in on its modules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from ..structure import Tap, Values
from .cache import to_numpy
from .structure import find_stack


class Diversion:
    """Has the attributes of `module`, and runs `call` in its place."""

    def __init__(self, module: Any, call: Callable[..., Any]) -> None:
        self._module, self._call = module, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


@contextmanager
def diverted(owner: Any, key: Any, call: Callable[..., Any]) -> Iterator[None]:
    """Send every call of the module `owner[key]` to `call(module, ...)`."""
    module = owner[key]
    owner[key] = Diversion(module, partial(call, module))
    try:
        yield
    finally:
        owner[key] = module


def trial(
    model: Any,
    chunks: Sequence[list[int]],
    taps: Mapping[int, Tap],
    *,
    cached: bool,
    padded: bool,
) -> Values:
    """mlx-lm keeps padding in its caches, and never in a mask, so there is none to try."""

    def call(tap: Tap, block: Any, x: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
        y: mx.array = block(x, *args, **kwargs)
        changed = tap(to_numpy(x)[1][0], to_numpy(y)[1][0], 0)
        return y if changed is None else mx.array(changed.astype(np.float32)[None], y.dtype)

    blocks, cache = find_stack(model).blocks, make_prompt_cache(model) if cached else None
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(module._set_training_mode, module.training)
        model.eval()
        for index, tap in taps.items():
            undo.enter_context(diverted(blocks, index, partial(call, tap)))
        logits = [model(mx.array([chunk]), cache=cache)[0] for chunk in chunks]
        return to_numpy(mx.concatenate(logits))[1]
