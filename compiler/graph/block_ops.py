"""The operations that a native block is written in.

On arrays (`block_arrays.py`) they give the floating model; traced (`block_lowering.py`), the IR.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .ops import Array, Value


class Activation(NamedTuple):
    """`x * gate(x)`, where `gate(-x)` is `1 - gate(x)`."""

    gate: Callable[[Array], Array]
    reach: int
    """A power of two, past which the gate is 1."""


def sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _normal_share(x: Array) -> Array:
    """NumPy has no error function. This is Abramowitz and Stegun's 7.1.26, good to 1e-7."""
    t = 1 / (1 + 0.3275911 / math.sqrt(2) * np.abs(x))
    series = 0.254829592 + t * (
        -0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))
    )
    return 0.5 + np.copysign(0.5 - 0.5 * t * series * np.exp(-0.5 * x * x), x)


SILU = Activation(sigmoid, 16)
_TANH_GELU = Activation(lambda x: sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)), 8)
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), SILU),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), _TANH_GELU),
    "gelu": Activation(_normal_share, 8),
    "quick_gelu": Activation(lambda x: sigmoid(1.702 * x), 8),
    "relu": Activation(lambda x: (x > 0).astype(x.dtype), 1),
}
"""These are keyed by the names that a checkpoint's settings use."""
HALF = Activation(lambda x: np.full_like(x, 0.5), 1)
"""With this, `activate` is half of a product, which no range proof can find too large."""


class Rotary(NamedTuple):
    frequencies: Array
    """RoPE's radians a token, for each pair of a head's channels that it rotates."""
    amplitude: float = 1.0
    reach: float = math.inf
    """The most tokens for which these hold."""


class Attending(NamedTuple):
    heads: int
    scale: float
    window: int = 0
    """How many of the latest tokens it sees, or 0 for all."""
    sinks: Array | None = None
    """For each head, a score that takes its share of the softmax, and has no value."""


MEMORY_SHIFTS = (2, 4)
"""A planned mesh has memories that forget over about 4 tokens, and over about 16."""


def memory_channels(width: int) -> list[slice]:
    """For each of `MEMORY_SHIFTS`, an eighth of the channels. The others follow them."""
    return [slice(n * (width // 8), (n + 1) * (width // 8)) for n in range(len(MEMORY_SHIFTS))]


class Experts(NamedTuple):
    """A block's experts. Each is read only when it is needed."""

    parts: Callable[[int], Any]
    """An expert's weights, by its number."""
    apply: Callable[["BlockOps", Any, Value], Value]
    """The result of the expert with these weights."""


class BlockOps(Protocol):
    def affine(self, name: str, x: Value, weight: Array, bias: Array | None) -> Value:
        """`weight @ x + bias`."""

    def channels(self, x: Value, start: int, stop: int) -> Value:
        """Channels `start` to `stop - 1`."""

    def repeat(self, x: Value, count: int) -> Value:
        """A value of one channel, in so many."""

    def concatenate(self, parts: Sequence[Value]) -> Value:
        """The parts side by side."""

    def add(self, x: Value, y: Value) -> Value:
        """The elementwise sum."""

    def rescale(self, x: Value, gain: Array, offset: Array | None = None) -> Value:
        """`gain * x + offset`, with an entry of each for each channel."""

    def rms_norm(self, x: Value, group: int, epsilon: float, centred: bool) -> Value:
        """RMSNorm of each `group` of channels, or LayerNorm if `centred`, with no gain."""

    def activate(self, x: Value, activation: Activation, times: Value | None = None) -> Value:
        """The activation of `x`, and times another value if one is given."""

    def sigmoid(self, x: Value, times: Value | None = None) -> Value:
        """`1 / (1 + exp(-x))`, and times another value if one is given."""

    def softplus(self, x: Value) -> Value:
        """`log(1 + exp(x))`."""

    def convolve(self, x: Value, taps: Array) -> Value:
        """The sum of `taps[j] * x[t - j]`, channel by channel. `x` is zero before the start."""

    def delta_rule(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        rates: Value,
        writes: Value,
        key_heads: int,
        corrects: bool = True,
    ) -> Value:
        """As in `Ops`, where a head keeps `exp(-rate)` of what it holds."""

    def remember(self, x: Value) -> Value:
        """Zero for the first token. The `memory_channels` are clipped, and then decay."""

    def position(self, like: Value, table: Array) -> Value:
        """For each token of `like`, the row of `table` at its position."""

    def rope(self, x: Value, group: int, rotary: Rotary) -> Value:
        """RoPE, in each head of `group` channels. Channel i pairs with i + pairs."""

    def attend(self, queries: Value, keys: Value, values: Value, how: Attending) -> Value:
        """Causal softmax attention."""

    def route(self, scores: Value, chosen: int, among_all: bool) -> Value:
        """A softmax's weights for the `chosen` best scores, and zeros for the others.

        The softmax is of those scores alone, or of all. Of equal scores, the earlier wins.
        """

    def experts(self, x: Value, weights: Value, experts: Experts) -> Value:
        """The sum of each expert's result times its weight."""
