"""The array operations that each framework supplies, so that fitting is written once."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compiler.graph.ops import Array

Tokens = NDArray[np.int64]
Weights = dict[str, Array]


class Arrays(ABC):
    xp: Any
    """`torch` or `mlx.core`, for `ArrayOps`."""

    @abstractmethod
    def array(self, values: Any) -> Array:
        """NumPy values on the model's device: floats as float32, integers as they are."""

    @abstractmethod
    def numpy(self, array: Array) -> NDArray[Any]:
        """An array's values, with floats as float32. No gradient passes."""

    @abstractmethod
    def constant(self, array: Array) -> Array:
        """The same array, with no gradient."""

    @abstractmethod
    def log_softmax(self, logits: Array) -> Array: ...

    @abstractmethod
    def for_products(self, array: Array) -> Array:
        """The array in bfloat16 if fast mode takes its products so, and otherwise as it is."""

    @abstractmethod
    def product(self, x: Array, y: Array) -> Array:
        """`for_products(x) @ for_products(y)`, as float32."""

    @abstractmethod
    def realise(self, *arrays: Any) -> None:
        """Compute these arrays, or collections of them, now, if the framework is lazy."""

    @abstractmethod
    def gradient(self, loss: Callable[[Weights], Array], weights: Weights) -> tuple[float, Weights]:
        """The value of a scalar `loss(weights)`, and its gradient for each weight."""

    def divergence(self, native: Array, candidate: Array) -> Array:
        """KL(native, candidate) at each position, from log-probabilities."""
        return (self.xp.exp(native) * (native - candidate)).sum(-1)
