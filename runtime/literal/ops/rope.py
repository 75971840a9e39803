"""`rope`: RoPE, which rotates pairs of each head's channels by the token's position."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import scaled, trimmed
from ..curves import curve_at
from ..step import Step

SINE_LIMIT = 1 << 26


def run(step: Step) -> Integers:
    group, pairs = step.op.parameters["group"], step.op.parameters["pairs"]
    angles = step.positions[:, None] * step.tables["frequencies"]
    sine, cosine = (_sine(step.tables["curve"], angles + ahead) for ahead in (0, 1 << 30))
    step.note("sine", sine, ("pair",), 32)
    step.note("cosine", cosine, ("pair",), 32)
    sine, cosine = sine[:, None], cosine[:, None]
    heads = step.given[0].reshape(len(angles), -1, group).copy()
    x, y = heads[..., :pairs], heads[..., pairs : 2 * pairs]
    x[...], y[...] = (
        trimmed(scaled(x, cosine, -24) - scaled(y, sine, -24)),
        trimmed(scaled(y, cosine, -24) + scaled(x, sine, -24)),
    )
    return heads.reshape(len(angles), -1)


def _sine(curve: Integers, angles: Integers) -> Integers:
    return np.clip(curve_at(curve, angles % (1 << 32) >> 4, 24), -SINE_LIMIT, SINE_LIMIT)
