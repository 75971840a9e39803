"""The operations that a mesh is written in.

On arrays (`arrays.py`) they give the floating mesh; traced (`mesh/lowering.py`), the IR.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

CLIP = 16.0
NORMALISED_CLIP = 65536.0
EPSILON = 2.0**-48
"""Added to the mean square in `normalise`: one Q24 step, squared."""
UNIT_EPSILON = 1e-6
"""Added to the squared length of a key or a query, in `delta_rule`."""

Array = Any
"""A NumPy, torch or MLX array."""

Singles = NDArray[np.float32]
Doubles = NDArray[np.float64]

Value = Any
"""What an `Ops` computes with: rows of channels, one row a token."""


class Ops(Protocol):
    """`relu`, `lag`, `prefix_mean` and `decay` need values bounded by a `clip`."""

    def affine(
        self, name: str, x: Value, weight: Array, bias: Array, first_bias: Array | None = None
    ) -> Value:
        """`weight @ x + bias`; a sequence's first token takes `first_bias` instead, if given."""

    def constant(self, like: Value, vector: Array) -> Value:
        """`vector`, for each token of `like`."""

    def channels(self, x: Value, start: int, stop: int) -> Value:
        """Channels `start` to `stop - 1`."""

    def concatenate(self, parts: Sequence[Value]) -> Value:
        """The parts side by side."""

    def add(self, x: Value, y: Value) -> Value:
        """The elementwise sum."""

    def clip(self, x: Value) -> Value:
        """`x` held to [-16, 16]."""

    def relu(self, x: Value) -> Value:
        """`max(x, 0)`."""

    def bind(self, x: Value, y: Value) -> Value:
        """The elementwise product."""

    def lag(self, x: Value, tokens: int) -> Value:
        """`x[t - tokens]`, zero before the start."""

    def prefix_mean(self, x: Value) -> Value:
        """The mean of `x[0..t]`, `t` included."""

    def decay(self, x: Value, shift: int) -> Value:
        """`e[t] = k e[t-1] + (1 - k) x[t]` with `k = 1 - 2^-shift`."""

    def delta_rule(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        forgets: Value,
        writes: Value,
        key_heads: int,
        corrects: bool = True,
    ) -> Value:
        """A memory that binds values to keys, by the gated delta rule; what it holds for the query.

        `forgets` and `writes` have a share for each head, held to 0 to 1. The head loses the first
        of all that it holds, and then what it holds for the key goes the second of the way to the
        value. Keys and queries count at unit length, and heads may share them.

        Without `corrects` it is Mamba-2's state: the value times `writes`, which may be over 1, is
        added to what the key holds, and keys and queries count at their own lengths.
        """

    def normalise(self, x: Value, reference: Value) -> Value:
        """`x` over the root mean square of the same token's `reference`, held to +-65536."""

    def zero_first(self, x: Value) -> Value:
        """Zero for a sequence's first token, `x` for the others."""
