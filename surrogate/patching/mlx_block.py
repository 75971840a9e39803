"""What an mlx-lm model calls in the place of a replaced block."""

from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import _BaseCache

from ...runtime.errors import HdccError
from .mlx_cache import MeshCache, to_numpy
from .past import PADDING, Past, run
from .windows import Run


class StandIn(nn.Module):  # type: ignore[misc, name-defined]
    """Runs the mesh at the first block of a run, and passes the state through at the others."""

    def __init__(self, block: Any, index: int, own: Run) -> None:
        super().__init__()
        self.__dict__.update(vars(block))  # The model reads `is_linear` and the like.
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
        cache: Any = next((a for a in (*args, *kwargs.values()) if isinstance(a, _BaseCache)), None)
        marks = None
        if cache is not None:
            if not isinstance(cache, MeshCache):
                MeshCache.adopt(cache, self.run)
            elif cache.run.key != self.run.key:
                raise self.run.cache_error()
            marks = cache.tick(batch, tokens)
        if not self.leads:
            return x

        try:
            wide, narrow = to_numpy(x)
        except ValueError as error:
            raise HdccError(
                f"the mesh at {self.run} cannot run inside mx.compile or vmap"
            ) from error
        pasts = [Past()] * batch if cache is None else cache.pasts
        y, streams = run(self.run.program, pasts, wide, marks)
        if cache is not None:
            # mlx-lm moves padding out of the way, so a past holds only the row's own tokens.
            rows = (
                narrow
                if marks is None
                else [n[m != PADDING] for n, m in zip(narrow, marks, strict=True)]
            )
            cache.pasts = [
                past.then(streams[i], rows[i], None, cache.trimmable)
                for i, past in enumerate(pasts)
            ]
        output: mx.array = self.without_gradient(x, mx.array(y).astype(x.dtype))
        return output
