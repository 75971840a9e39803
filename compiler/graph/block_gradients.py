"""A native block's operations on whole sequences, on a tape that gradients then flow back along."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .block_arrays import BlockArrays, attention_weights, by_head, by_token, places_in
from .block_ops import Activation, Attending, Experts, Rotary
from .calibrating import CalibratingArrays, Pending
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

    def __init__(self, on_expert: "OnExpert" = lambda *_: None) -> None:
        """An expert's values are not kept. `on_expert` sees them, as the gradients pass it."""
        self._on_expert = on_expert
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

    def repeat(self, x: Taped, count: int) -> Taped:
        return self._note(self._ops.repeat(x.value, count), lambda g: [g.sum(-1, keepdims=True)], x)

    def concatenate(self, parts: Sequence[Taped]) -> Taped:
        y = self._ops.concatenate([part.value for part in parts])
        ends = np.cumsum([part.value.shape[-1] for part in parts[:-1]])
        return self._note(y, lambda g: np.split(g, ends, axis=-1), *parts)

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
        corrects: bool = True,
    ) -> Taped:
        q, k, v, r, w = (x.value for x in (queries, keys, values, rates, writes))

        def back(gradient: Array) -> list[Array]:
            sequences = zip(q, k, v, np.exp(-r), w, gradient, strict=True)
            found = [delta_rule_gradients(given, key_heads, g, corrects) for *given, g in sequences]
            *vectors, of_logs, of_writes = map(np.stack, zip(*found, strict=True))
            return [*vectors, -of_logs, of_writes]

        y = self._ops.delta_rule(q, k, v, r, w, key_heads, corrects)
        return self._note(y, back, queries, keys, values, rates, writes)

    def remember(self, x: Taped) -> Taped:
        raise AssertionError("only native blocks are taped, and they have no mesh")

    def position(self, like: Taped, table: Array) -> Taped:
        return Taped(self._ops.position(like.value, table))

    def rope(self, x: Taped, group: int, rotary: Rotary) -> Taped:
        undone = rotary._replace(frequencies=-rotary.frequencies)
        y = self._ops.rope(x.value, group, rotary)
        return self._note(y, lambda g: [self._ops.rope(g, group, undone)], x)

    def attend(self, queries: Taped, keys: Taped, values: Taped, how: Attending) -> Taped:
        given, scale = (queries.value, keys.value, values.value), how.scale
        y = self._ops.attend(*given, how)

        def back(gradient: Array) -> list[Array]:
            found = []
            for q, k, v, mixed, g in by_head(y.shape[2] // how.heads, *given, y, gradient):
                shares = np.divide(*attention_weights(q, k, how))
                scores = g @ v.swapaxes(2, 3) - np.sum(g * mixed, axis=3, keepdims=True)
                scores *= shares
                of_keys, of_values = (
                    (a.swapaxes(2, 3) @ b).sum(axis=1, keepdims=True)
                    for a, b in ((scores, q), (shares, g))
                )
                found.append([*map(by_token, (scores @ k * scale, of_keys * scale, of_values))])
            return [np.stack(each) for each in zip(*found, strict=True)]

        return self._note(y, back, queries, keys, values)

    def route(self, scores: Taped, chosen: int, among_all: bool) -> Taped:
        y = self._ops.route(scores.value, chosen, among_all)
        shares = self._ops.route(scores.value, y.shape[-1], True) if among_all else y
        return self._note(y, lambda g: [g * y - shares * np.sum(g * y, -1, keepdims=True)], scores)

    def experts(self, x: Taped, weights: Taped, experts: Experts) -> Taped:
        def back(gradient: Array) -> list[Array]:
            of_x, of_weights = np.zeros_like(x.value), np.zeros_like(weights.value)
            for number, tokens in self._ops.routed(weights.value):
                ops, parts, g = BlockGradients(), experts.parts(number), gradient[tokens]
                made = experts.apply(ops, parts, given := Taped(x.value[tokens][None]))
                ops.flow_back(made, (g * weights.value[*tokens, number, None])[None])
                of_x[tokens] += np.asarray(given.gradient)[0]
                of_weights[*tokens, number] = np.einsum("tc,tc->t", g, made.value[0])
                self._on_expert(number, parts, ops)
            return [of_x, of_weights]

        y = CalibratingArrays().experts(x.value, weights.value, experts)
        return self._note(y, back, x, weights)


OnExpert = Callable[[int, Any, BlockGradients], None]
"""Takes an expert's number, its weights, and its own tape."""
