"""The host for mlx-lm models."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import mlx.core as mx
import mlx_lm.utils
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import make_prompt_cache
from numpy.typing import NDArray

from ....compiler.graph.ops import Array
from ..arrays import Tokens, Weights
from ..interface import SMALL_MODEL, STORED, Host
from .calling import Diversion, diverted
from .generation import stop_tokens
from .settings import translated
from .structure import find_stack, setting

SUMMED_AT_ONCE = 256


class MlxHost(Host):
    kind = "mlx"
    libraries = ("mlx", "mlx-lm")
    xp = mx
    _find_stack = staticmethod(find_stack)
    _setting = staticmethod(setting)
    _stop_tokens = staticmethod(stop_tokens)

    @classmethod
    def load(cls, name: str, dtype: str | None, fast: bool, trust_remote_code: bool) -> Self:
        trust: Any = {"trust_remote_code": trust_remote_code}
        config = translated(mlx_lm.utils.load_config(mlx_lm.utils._download(name)))
        model, tokenizer, *_ = mlx_lm.utils.load(name, trust, config, lazy=True, **trust)
        model._hdcc_source = name
        stored = cls._block_sizes(model)
        small = mlx_lm.utils.get_total_parameters(model) <= SMALL_MODEL
        if dtype != STORED and (dtype or small):
            model.set_dtype(getattr(mx, dtype or "float32"))
        tree_map(mx.eval, model.parameters())  # one at a time, so that no second copy builds up
        host = cls(model, tokenizer, name, fast)
        host._stored = stored
        return host

    def array(self, values: Any) -> Array:
        values = np.asarray(values)
        return mx.array(values.astype(np.float32) if values.dtype.kind == "f" else values)

    def numpy(self, array: Array) -> NDArray[Any]:
        floating = mx.issubdtype(array.dtype, mx.floating)
        return np.array(array.astype(mx.float32) if floating else array)

    def constant(self, array: Array) -> Array:
        return mx.stop_gradient(array)

    def log_softmax(self, logits: Array) -> Array:
        """Summed in two levels: one float32 sum over a vocabulary is off by 4e-4 on a CPU."""
        padding = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % SUMMED_AT_ONCE)]
        padded = mx.pad(logits, padding, constant_values=-1e30)
        sums = mx.logsumexp(mx.unflatten(padded, -1, (-1, SUMMED_AT_ONCE)), axis=-1)
        return logits - mx.logsumexp(sums, axis=-1, keepdims=True)

    def for_products(self, array: Array) -> Array:
        return array

    def product(self, x: Array, y: Array) -> Array:
        return x @ y

    def realise(self, *arrays: Any) -> None:
        mx.eval(*arrays)

    def gradient(self, loss: Callable[[Weights], Array], weights: Weights) -> tuple[float, Weights]:
        training = self.model.training
        self.model.train()  # otherwise Metal picks kernels that have no gradient
        try:
            value, gradients = mx.value_and_grad(loss)(weights)
            mx.eval(value, gradients)
        finally:
            self.model.train(training)
        return float(value), gradients

    def decoder(self) -> Callable[[Tokens], NDArray[np.float32]]:
        cache = make_prompt_cache(self.model)

        def step(tokens: Tokens) -> NDArray[np.float32]:
            if tokens.shape[1] > 1:  # as mlx-lm does: the prompt's logits are never computed
                self.model(self.array(tokens[:, :-1]), cache=cache)
            return self.numpy(self.model(self.array(tokens[:, -1:]), cache=cache)[:, -1])

        return step

    @staticmethod
    def _size(block: Any) -> int:
        weights: Any = tree_flatten(block.parameters())
        return sum(weight.nbytes for _, weight in weights)

    def _forward(self, tokens: Tokens, source: Array | None = None) -> Array:
        return self.model(self.array(tokens))

    def computing(self, source: Array | None) -> AbstractContextManager[Any]:
        return nullcontext()

    def _diversion(self, module: Any, call: Callable[..., Any]) -> Any:
        return Diversion(module, call)

    def watching(self, block: Any, name: str, outputs: list[Any]) -> AbstractContextManager[Any]:
        def watch(child: Any, /, *args: Any, **kwargs: Any) -> Any:
            outputs.append(child(*args, **kwargs))
            return outputs[-1]

        return diverted(block, name, watch)

    def as_residual(self, states: Array) -> Array:
        return states.astype(self._residual)

    def as_states(self, states: Array) -> Array:
        states = states.astype(mx.float32)
        if not self.model.training:
            mx.eval(states)
        return states
