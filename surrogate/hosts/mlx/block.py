"""What an mlx-lm model calls in the place of a replaced block."""

import functools
from types import SimpleNamespace
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from mlx_lm.models.cache import _BaseCache

from ....runtime.bound import BoundCall
from ....runtime.stream import Stream
from ..history import PADDING, History, advance
from ..runs import Run
from .cache import MeshCache, start, to_numpy

FEW_TOKENS = 16
"""Up to so many tokens, building a call's graph takes a noticeable share of its time."""


class StandIn(Module):
    """Runs the mesh at the first block of a run, and passes the state through at the others."""

    def __init__(self, block: Any, index: int, own: Run) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.__dict__.update(vars(_weightless(block)))
        self.run, self.leads = own, index == own.first and own.program is not None

        def refuse(*_: Any) -> NoReturn:
            raise own.gradient_error()

        guard: Any = mx.custom_function(lambda x, y: y)
        guard.vjp(refuse)
        guard.jvp(refuse)
        self.without_gradient: Any = lambda x, y: guard(x, y)  # unlike `guard`, it can be copied

    def _extra_repr(self) -> str:
        return str(self.run)

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        batch, tokens, _ = x.shape
        cache, kinds = _cache_among(args, kwargs), None
        if cache is not None:
            MeshCache.claim(cache, self.run)
            kinds = cache.tick(batch, tokens)
        if not self.leads:
            return x

        try:
            wide, stored = to_numpy(x)
        except ValueError as error:
            raise self.run.tracing_error("mx.compile or vmap") from error
        histories = [History()] * batch if cache is None else cache.histories
        if (
            batch == tokens == len(histories) == 1
            and kinds is None
            and type(histories[0].stream) is Stream
        ):
            y, streams = self._next_token(histories[0].stream, wide)
        else:
            y, streams = advance(self.run.program, histories, wide, kinds)
        if cache is not None:
            rows: Any = stored
            if kinds is not None:  # mlx-lm moves padding out of the way, so it has no position.
                rows = [row[own != PADDING] for row, own in zip(stored, kinds, strict=True)]
            cache.histories = [
                history.then(streams[i], rows[i], None, cache.truncatable)
                for i, history in enumerate(histories)
            ]
        output: mx.array = self.without_gradient(x, mx.array(y, x.dtype))
        return output

    def _next_token(self, stream: Stream, x: Any) -> tuple[Any, list[Any]]:
        """`advance` for one token, with less Python to fetch into cold caches."""
        try:
            call = self.run.idle.pop()
        except IndexError:
            call = BoundCall(self.run.program.stream(), *np.empty((2, *x.shape[1:]), np.float32))
        call.target.memory[:], call.x[:] = stream.memory, x
        call()
        result = call.y[None].copy(), [call.target.copy()]
        self.run.idle.append(call)
        return result


def run_of(block: Any) -> Run | None:
    return block.run if isinstance(block, StandIn) else None


def _weightless(module: Any) -> SimpleNamespace:
    """The attributes of a module and of its children, which the model reads to pick a mask."""
    children = {
        name: _weightless(child) for name, child in module.items() if isinstance(child, Module)
    }
    return SimpleNamespace(**vars(module) | children)


@functools.cache
def with_async_eval(kind: type) -> type:
    """A kind of block that sets the device going as soon as its own graph is built.

    A mesh waits for its input, which leaves the device idle. With this, the device has work again
    while Python builds the graph of the remaining blocks.
    """
    if getattr(kind, "starts_device", False):
        return kind
    native: Any = kind

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = native.__call__(self, *args, **kwargs)
        if output.shape[1] <= FEW_TOKENS and _cache_among(args, kwargs) is not None:
            start(output)
        return output

    return type(kind.__name__, (kind,), {"__call__": call, "starts_device": True})


def _cache_among(args: Any, kwargs: Any) -> Any:
    return next((a for a in (*args, *kwargs.values()) if isinstance(a, _BaseCache)), None)
