"""A native block's operations on whole sequences, on a tape that gradients then flow back along."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .block_arrays import BlockArrays, attention_weights, by_head, by_token, places_in
from .block_ops import Activation, Rotary
from .calibrating import Pending
from .delta_rule import delta_rule_gradients
from .ops import Array

NUDGE = 2.0**-7
"""An activation's slope is a central difference, with this step to each side."""


@dataclass(eq=False)
class Taped:
    value: Array
    gradient: Array | None = None
    owned: Array | None = None
    """While this is the gradient, no other value shares it, so it may be added to in place."""
    fixed: bool = False
    """Whether it is data, whose gradient an affine map need not work out."""


Back = Callable[[Array], Sequence[Array]]
"""Takes the gradient of an operation's result, and gives those of its arguments."""


class BlockGradients:
    """`BlockOps` that remember their steps. Products are rough, and weights get no gradients."""

    def __init__(self) -> None:
        self._ops = BlockArrays()
        self._tape: list[tuple[Taped, Sequence[Taped], Back]] = []
        self.affines: dict[str, tuple[Taped, Taped]] = {}
        """Each affine map's input and output."""

    def flow_back(self, result: Taped, gradient: Array) -> None:
        """Give every value that led to `result` its gradient."""
        result.gradient = gradient
        while self._tape:
            made, given, back = self._tape.pop()
            if made.gradient is not None:
                for x, more in zip(given, back(made.gradient), strict=True):
                    x.gradient = more if x.gradient is None else x.gradient + more

    def _note(self, value: Array, back: Back, *given: Taped) -> Taped:
        self._tape.append((made := Taped(value), given, back))
        return made

    def affine(self, name: str, x: Taped, weight: Array, bias: Array | None) -> Taped:
        def back(gradient: Array) -> list[Array]:
            return [Pending(gradient, weight.T).made()]

        value = Pending(x.value, weight, bias).made()
        y = Taped(value) if x.fixed else self._note(value, back, x)
        self.affines[name] = x, y
        return y

    def channels(self, x: Taped, start: int, stop: int) -> Taped:
        def back(gradient: Array) -> list[Array]:
            if x.gradient is None or x.gradient is not x.owned:
                shape, given = x.value.shape, x.gradient
                x.gradient = x.owned = np.zeros(shape, gradient.dtype) if given is None else +given
            np.asarray(x.gradient)[..., start:stop] += gradient
            return []

        return self._note(x.value[..., start:stop], back)

    def add(self, x: Taped, y: Taped) -> Taped:
        return self._note(x.value + y.value, lambda g: [g, g], x, y)

    def rescale(self, x: Taped, gain: Array, offset: Array | None = None) -> Taped:
        return self._note(self._ops.rescale(x.value, gain, offset), lambda g: [g * gain], x)

    def rms_norm(self, x: Taped, group: int, epsilon: float, centred: bool) -> Taped:
        y = self._ops.rms_norm(x.value, group, epsilon, centred)

        def back(gradient: Array) -> list[Array]:
            g, given, made = (a.reshape(-1, group) for a in (gradient, x.value, y))
            g = g - made * np.mean(g * made, axis=1, keepdims=True)
            if centred:
                g, given = (a - a.mean(axis=1, keepdims=True) for a in (g, given))
            g /= np.sqrt(np.mean(given**2, axis=1, keepdims=True) + epsilon)
            return [g.reshape(y.shape)]

        return self._note(y, back, x)

    def activate(self, x: Taped, activation: Activation, times: Taped | None = None) -> Taped:
        given = [x] if times is None else [x, times]

        def back(gradient: Array) -> list[Array]:
            found = [np.empty(gradient.shape, gradient.dtype) for _ in given]
            for some in places_in(gradient):
                g, at = gradient[some], x.value[some]
                above, below = ((at + n) * activation.gate(at + n) for n in (NUDGE, -NUDGE))
                found[0][some] = g * (above - below) / (2 * NUDGE)
                if times is not None:
                    found[0][some] *= times.value[some]
                    found[1][some] = g * at * activation.gate(at)
            return found

        y = self._ops.activate(x.value, activation, None if times is None else times.value)
        return self._note(y, back, *given)

    def _times(self, y: Taped, times: Taped | None) -> Taped:
        if times is None:
            return y
        return self._note(y.value * times.value, lambda g: [g * times.value, g * y.value], y, times)

    def sigmoid(self, x: Taped, times: Taped | None = None) -> Taped:
        y = self._ops.sigmoid(x.value)
        return self._times(self._note(y, lambda g: [g * y * (1 - y)], x), times)

    def softplus(self, x: Taped) -> Taped:
        y = self._ops.softplus(x.value)
        return self._note(y, lambda g: [g * self._ops.sigmoid(x.value)], x)

    def convolve(self, x: Taped, taps: Array) -> Taped:
        y = self._ops.convolve(x.value, taps)
        return self._note(y, lambda g: [self._ops.convolve(g[:, ::-1], taps)[:, ::-1]], x)

    def delta_rule(
        self,
        queries: Taped,
        keys: Taped,
        values: Taped,
        rates: Taped,
        writes: Taped,
        key_heads: int,
    ) -> Taped:
        q, k, v, r, w = (x.value for x in (queries, keys, values, rates, writes))

        def back(gradient: Array) -> list[Array]:
            sequences = zip(q, k, v, np.exp(-r), w, gradient, strict=True)
            found = [delta_rule_gradients(given, key_heads, g) for *given, g in sequences]
            *vectors, of_logs, of_writes = map(np.stack, zip(*found, strict=True))
            return [*vectors, -of_logs, of_writes]

        y = self._ops.delta_rule(q, k, v, r, w, key_heads)
        return self._note(y, back, queries, keys, values, rates, writes)

    def remember(self, x: Taped) -> Taped:
        raise AssertionError("only native blocks are taped, and they have no mesh")

    def position(self, like: Taped, table: Array) -> Taped:
        return Taped(self._ops.position(like.value, table))

    def rope(self, x: Taped, group: int, rotary: Rotary) -> Taped:
        undone = rotary._replace(frequencies=-rotary.frequencies)
        y = self._ops.rope(x.value, group, rotary)
        return self._note(y, lambda g: [self._ops.rope(g, group, undone)], x)

    def attend(
        self, queries: Taped, keys: Taped, values: Taped, heads: int, scale: float, window: int
    ) -> Taped:
        given = queries.value, keys.value, values.value
        y = self._ops.attend(*given, heads, scale, window)

        def back(gradient: Array) -> list[Array]:
            found = []
            for q, k, v, mixed, g in by_head(y.shape[2] // heads, *given, y, gradient):
                shares = attention_weights(q, k, scale, window)
                shares /= shares.sum(axis=3, keepdims=True)
                scores = g @ v.swapaxes(2, 3) - np.sum(g * mixed, axis=3, keepdims=True)
                scores *= shares
                of_keys, of_values = (
                    (a.swapaxes(2, 3) @ b).sum(axis=1, keepdims=True)
                    for a, b in ((scores, q), (shares, g))
                )
                found.append([*map(by_token, (scores @ k * scale, of_keys * scale, of_values))])
            return [np.stack(each) for each in zip(*found, strict=True)]

        return self._note(y, back, queries, keys, values)
