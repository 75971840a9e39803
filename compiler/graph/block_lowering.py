"""Traces a native block into the IR."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...runtime.format.ir import FRACTION_BITS, NO_ESCAPE, Opcode, Operation
from ...runtime.format.trellis import arithmetic_bits
from .block_ops import (
    MEMORY_SHIFTS,
    Activation,
    Attending,
    Experts,
    Rotary,
    memory_channels,
    sigmoid,
)
from .listing import CLIP_BITS, Listing, as_shifted, epsilon_root
from .ops import CLIP, Array

PIECES = 16
PRODUCT_BITS = 57
"""What a projection's results are proven to stay within. Later operations add at most 3 bits."""
MOST_ROTATED_BITS = 52
SCORES_A_NAT = 2**12 / math.log(2)
"""Attention's scores count halvings, in units of 2^-12."""
SOFTPLUS_REACH = 20
"""Past this, softplus is within a Q24 step of ReLU. A larger gap would make a slow head forget."""
MOST_SOFTPLUS = 8192
"""Softplus is clipped to this, so that the range proof has room for whatever multiplies it."""


def _lost_for_each_rate(x: Array) -> Array:
    share = -np.expm1(-np.abs(x)) / np.abs(x)
    return np.where(x > 0, share, 1 - share)


FORGETTING = Activation(_lost_for_each_rate, 16)
"""`1 - exp(-x)` for a positive `x`. As `x` times a gate, it is precise for the smallest rates."""


class LoweredMap(NamedTuple):
    """An affine map as `project` operations on `hadamard(gains * (x - centre))`."""

    centre: Array
    gains: Array
    levels: int
    escape: int
    projections: Sequence[tuple[Array, Operation]]
    """Each has the indices of the rows that it makes. Their arguments are not yet set."""
    bias: Array
    first_bias: Array | None
    """The first token's, if it has one of its own."""
    activation_bits: int | None = None
    """These are in the place of the stage's."""


class KeySmoothing(NamedTuple):
    """Attention is given `(keys - centre) * key_gains` and `queries * query_gains`.

    No gain is over 1, which keeps the range proof as it was. A key's gain times its query's is the
    same in every channel, and attention's scale makes up for it. Where `head_levels` allows, each
    head of both then has a Hadamard rotation, which changes no score.
    """

    centre: Array
    key_gains: Array | None = None
    query_gains: Array | None = None


def head_levels(width: int) -> int:
    """Those of the Hadamard rotation of a head, or 0 if no rotation has its width."""
    return width.bit_length() - 1 if width >= 64 and width.bit_count() == 1 else 0


class Traced(NamedTuple):
    """An operation's value, with a rescaling yet to be applied, or folded into the next."""

    at: int
    gain: Array | None = None
    offset: Array | None = None
    order: Array | None = None
    """Where each channel is, in a value whose channels are yet to be gathered."""


class BlockTracer:
    """`BlockOps` on a listing."""

    def __init__(
        self,
        width: int,
        maps: Mapping[str, LoweredMap],
        activation_bits: int | None,
        smoothing: KeySmoothing | None = None,
        first_expert: int = 0,
    ) -> None:
        """With no `activation_bits`, activations have 8 bits, and a massive token has 16."""
        self.listing, self._maps, self._activation_bits = Listing(width), maps, activation_bits
        self._smoothing, self._first_expert, self.input = smoothing, first_expert, Traced(0)

    def settled(self, x: Traced) -> int:
        at = x.at if x.order is None else self.listing.gather(x.at, x.order)
        for code, vector in (Opcode.BIND, x.gain), (Opcode.ADD, x.offset):
            if vector is not None:
                at = self.listing.like_first(code, at, self.listing.constant(vector))
        return at

    def affine(self, name: str, x: Traced, weight: Array, bias: Array | None) -> Traced:
        own, listing = self._maps[name], self.listing
        gain = own.gains if x.gain is None else own.gains * x.gain
        centre = own.gains * (own.centre - (0 if x.offset is None else x.offset))
        headroom = PRODUCT_BITS - own.levels - 1 - _bits_of_row_sums(own)
        unscaled = self.settled(Traced(x.at, order=x.order))
        rotated = self._hadamard(unscaled, gain, centre, own.levels, headroom)
        bits = own.activation_bits or self._activation_bits
        escape = NO_ESCAPE if bits else own.escape
        quantised = listing.like_first(Opcode.QUANTISE, rotated, bits=bits or 8, escape=escape)
        pieces = []
        for rows, projection in own.projections:
            addend = listing.constant(own.bias[rows])
            if own.first_bias is not None:
                first = listing.constant(own.first_bias[rows])
                addend = listing.like_first(Opcode.FIRST, addend, first)
            pieces.append(listing.append(replace(projection, arguments=(quantised, addend))))
        if len(pieces) == 1:
            return Traced(pieces[0])
        order = np.concatenate([rows for rows, _ in own.projections])
        return Traced(listing.concatenate(pieces), order=np.argsort(order))

    def unrotate(self, x: Traced, gains: Array, levels: int) -> Traced:
        """Undo the Hadamard rotation of a row of a matrix, as the embedding needs."""
        usual = np.full(self.listing.width(x.at), np.median(np.abs(gains)))
        mixed = self._hadamard(self.settled(x), usual, 0 * usual, levels, 36)
        return Traced(self.listing.gather(mixed, np.arange(len(gains))), gains / usual[0])

    def _hadamard(self, x: int, gains: Array, centres: Array, levels: int, bits: int) -> int:
        gain_shift = int(np.clip(30 - math.frexp(np.abs(gains).max())[1], 0, 60))
        centre_shift, stored_centres = as_shifted(centres, 31)
        parameters = {
            "levels": levels,
            "gain_shift": gain_shift,
            "centre_shift": centre_shift,
            "bits": int(np.clip(bits, 0, MOST_ROTATED_BITS)),
        }
        tables = {"gains": np.rint(np.ldexp(gains, gain_shift)), "centres": stored_centres}
        width = -(-len(gains) >> levels) << levels
        return self.listing.append(Operation(Opcode.HADAMARD, width, (x,), parameters, tables))

    def channels(self, x: Traced, start: int, stop: int) -> Traced:
        places = np.arange(start, stop) if x.order is None else x.order[start:stop]
        if x.gain is not None:
            x, places = Traced(self.settled(x)), np.arange(start, stop)
        return Traced(self.listing.gather(x.at, places))

    def repeat(self, x: Traced, count: int) -> Traced:
        return Traced(self.listing.gather(self.settled(x), np.zeros(count, int)))

    def concatenate(self, parts: Sequence[Traced]) -> Traced:
        return Traced(self.listing.concatenate([*map(self.settled, parts)]))

    def add(self, x: Traced, y: Traced) -> Traced:
        return self._apply(Opcode.ADD, x, y)

    def rescale(self, x: Traced, gain: Array, offset: Array | None = None) -> Traced:
        if x.offset is not None:
            x = Traced(self.settled(x))
        gain = np.asarray(gain, np.float64)
        return Traced(x.at, gain if x.gain is None else gain * x.gain, offset, x.order)

    def rms_norm(self, x: Traced, group: int, epsilon: float, centred: bool) -> Traced:
        root = epsilon_root(epsilon)
        return self._apply(Opcode.RMS_NORM, x, group=group, centred=centred, epsilon_root=root)

    def activate(self, x: Traced, activation: Activation, times: Traced | None = None) -> Traced:
        curve = fitted_curve(lambda size: activation.gate(-size), activation.reach)
        shift = FRACTION_BITS + int(math.log2(activation.reach / PIECES))
        given = (x,) if times is None else (x, times)
        return self._apply(Opcode.ACTIVATE, *given, tables={"curve": curve}, shift=shift)

    def sigmoid(self, x: Traced, times: Traced | None = None) -> Traced:
        y = self._spline(x, sigmoid)
        return y if times is None else self._apply(Opcode.BIND, y, times)

    def softplus(self, x: Traced) -> Traced:
        x, stretch = Traced(self.settled(x)), SOFTPLUS_REACH / PIECES
        ones = np.ones(self.listing.width(x.at))
        nearer = self.rescale(x, ones / stretch)
        corner = self._spline(nearer, lambda near: np.logaddexp(0, -stretch * np.abs(near)))
        line = self.rescale(self._apply(Opcode.RELU, x), ones * CLIP / MOST_SOFTPLUS)
        held = self._apply(Opcode.CLIP, line, bits=CLIP_BITS)
        return self.add(self.rescale(held, ones * MOST_SOFTPLUS / CLIP), corner)

    def _spline(self, x: Traced, function: Callable[[Array], Array]) -> Traced:
        """Approximate a function by cubics, each over an interval of length 1."""
        below = fitted_curve(lambda size: function(-size), PIECES)
        tables = {"below": below, "above": fitted_curve(function, PIECES)}
        return self._apply(Opcode.SPLINE, x, tables=tables, shift=FRACTION_BITS)

    def convolve(self, x: Traced, taps: Array) -> Traced:
        if len(taps) == 1:
            return self.rescale(x, taps[0])
        shift, weights = as_shifted(taps, 31)
        tables = {"weights": weights}
        return self._apply(Opcode.CONVOLVE, x, tables=tables, taps=len(taps), shift=shift)

    def delta_rule(
        self,
        queries: Traced,
        keys: Traced,
        values: Traced,
        rates: Traced,
        writes: Traced,
        key_heads: int,
        corrects: bool = True,
    ) -> Traced:
        given = queries, keys, values, self.activate(rates, FORGETTING), writes
        return Traced(self.listing.delta_rule([*map(self.settled, given)], key_heads, corrects))

    def remember(self, x: Traced) -> Traced:
        listing, parts = self.listing, []
        later = Traced(listing.like_first(Opcode.FIRST, self.settled(x)))
        memories = memory_channels(width := listing.width(later.at))
        for own, shift in zip(memories, MEMORY_SHIFTS, strict=True):
            held = self._apply(
                Opcode.CLIP, self.channels(later, own.start, own.stop), bits=CLIP_BITS
            )
            parts.append(self._apply(Opcode.DECAY, held, shift=shift).at)
        parts.append(self.channels(later, memories[-1].stop, width).at)
        return Traced(listing.concatenate(parts))

    def position(self, like: Traced, table: Array) -> Traced:
        shift, values = as_shifted(table, 16)
        parameters = {"rows": len(table), "shift": shift}
        stored = Operation(Opcode.POSITION, table.shape[1], (), parameters, {"values": values})
        return Traced(self.listing.append(stored))

    def rope(self, x: Traced, group: int, rotary: Rotary) -> Traced:
        tables = {
            "curve": fitted_curve(lambda angle: rotary.amplitude * np.sin(angle), 2 * math.pi),
            "frequencies": np.rint(rotary.frequencies / (2 * math.pi) * 2**32) % 2**32,
        }
        return self._apply(
            Opcode.ROPE, x, tables=tables, group=group, pairs=len(rotary.frequencies)
        )

    def attend(self, queries: Traced, keys: Traced, values: Traced, how: Attending) -> Traced:
        heads, scale, window, sinks = how
        if self._smoothing is not None:
            centre, key_gains, query_gains = self._smoothing
            if key_gains is not None and query_gains is not None:
                scale /= key_gains[0] * query_gains[0]
            q, k = self.settled(queries), self.settled(keys)
            if levels := head_levels(self.listing.width(q) // heads):
                queries = self._rotated_heads(q, query_gains, 0.0, levels)
                keys = self._rotated_heads(k, key_gains, centre, levels)
            else:
                queries = Traced(q, query_gains)
                keys = Traced(self.settled(Traced(k, offset=-centre)), key_gains)
        factor = round(scale / math.log(2) * 2**FRACTION_BITS)
        settings = {"heads": heads, "window": window, "factor": factor, "bytes": 1}
        given = [queries, keys, values]
        if sinks is not None:
            given.append(Traced(self.listing.constant(sinks * SCORES_A_NAT / 2**FRACTION_BITS)))
        return self._apply(Opcode.ATTEND, *given, tables=None, **settings)

    def route(self, scores: Traced, chosen: int, among_all: bool) -> Traced:
        return self._apply(Opcode.ROUTE, scores, chosen=chosen, among_all=among_all)

    def experts(self, x: Traced, weights: Traced, experts: Experts) -> Traced:
        """Each expert is traced on its own, as a stage."""
        return self._apply(Opcode.EXPERTS, x, weights, first=self._first_expert)

    def _rotated_heads(
        self, x: int, gains: Array | None, centre: Array | float, levels: int
    ) -> Traced:
        gains = 2 ** (-levels / 2) * (np.ones(self.listing.width(x)) if gains is None else gains)
        return Traced(self._hadamard(x, gains, gains * centre, levels, MOST_ROTATED_BITS))

    def _apply(
        self,
        code: Opcode,
        *given: Traced,
        tables: dict[str, Array] | None = None,
        **parameters: int,
    ) -> Traced:
        arguments = map(self.settled, given)
        return Traced(self.listing.like_first(code, *arguments, tables=tables, **parameters))


def fitted_curve(function: Callable[[Array], Array], end: float) -> Array:
    """`function` from 0 to `end`, as Q24 cubics through each piece's Chebyshev points."""
    along = (np.polynomial.chebyshev.chebpts1(4) + 1) / 2
    values = function((np.arange(PIECES) + along[:, None]) * end / PIECES)
    terms = np.linalg.solve(np.vander(along, increasing=True), values)
    return np.rint(np.ldexp(terms, FRACTION_BITS))


def _bits_of_row_sums(own: LoweredMap) -> int:
    """Enough bits for the sum of any row's magnitudes, even if it is later widened."""
    largest = max(
        np.ldexp(op.tables["multipliers"], op.tables["exponents"] + arithmetic_bits(op) - 1).max()
        for _, op in own.projections
    )
    return math.frexp(largest * (-(-len(own.gains) >> own.levels) << own.levels))[1]
