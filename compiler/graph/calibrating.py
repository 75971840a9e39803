"""A block's operations for calibration, which has many tokens and needs only a few digits."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .block_arrays import BlockArrays
from .block_ops import Activation
from .ops import Array
from .products import Multiplier, cached_bands

VALUES_AT_ONCE = 1 << 22


class Pending(NamedTuple):
    """An affine map's outputs, which are yet to be made."""

    x: Array
    """[passages, tokens, channels]"""
    weight: Array
    bias: Array | None = None
    first_bias: Array | None = None
    """What is added besides for a passage's first token."""

    def channels(self, start: int, stop: int) -> "Pending":
        return Pending(self.x, *(a if a is None else a[start:stop] for a in self[1:]))

    def of(self, passages: list[slice]) -> Iterator[Array]:
        multiplied = Multiplier(self.weight.T, rough=True)
        for x in (self.x[some] for some in passages):
            y = multiplied(x.reshape(-1, x.shape[2])).reshape(*x.shape[:2], -1)
            if self.bias is not None:
                y += self.bias
            if self.first_bias is not None:
                y[:, 0] += self.first_bias
            yield y

    def made(self) -> Array:
        return next(self.of([slice(None)]))


class CalibratingArrays(BlockArrays):
    """Its products are rough. The MLP's first, which is the widest array of a block, is never held
    whole: it stays `Pending` until it is activated, a few passages at a time."""

    def affine(self, name: str, x: Array, weight: Array, bias: Array | None) -> Array:
        return self.when_needed(name, Pending(x, weight, bias))

    def when_needed(self, name: str, outputs: Pending) -> Array:
        return outputs if name == "up" else outputs.made()

    def channels(self, x: Array, start: int, stop: int) -> Array:
        if isinstance(x, Pending):
            return x.channels(start, stop)
        return super().channels(x, start, stop)

    def activate(self, x: Array, activation: Activation, times: Array | None = None) -> Array:
        if not isinstance(x, Pending):
            return super().activate(x, activation, times)
        y = np.empty((*x.x.shape[:2], len(x.weight)), x.x.dtype)
        passages = list(cached_bands(y, VALUES_AT_ONCE))
        factors = [own.of(passages) for own in (x, times) if own is not None]
        for some, gates, *others in zip(passages, *factors, strict=True):
            y[some] = super().activate(gates, activation, *others)
        return y
