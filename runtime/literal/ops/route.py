"""`route`: a softmax's weights for each token's best-scored experts, and zeros for the rest."""

import numpy as np

from ...format.ir import Integers
from ..arithmetic import round_divide, scaled
from ..curves import HALVING_BITS, power, shifted_down
from ..step import Step

LOG2_E = 12102203
"""In units of 2^-23."""
FARTHEST = 32 << HALVING_BITS


def run(step: Step) -> Integers:
    scores, settings = step.given[0], step.op.parameters
    gaps = scores.max(axis=1, keepdims=True) - scores
    distances = np.minimum(scaled(gaps, LOG2_E, HALVING_BITS - 24 - 23), FARTHEST)
    shares = shifted_down(power(distances), distances >> HALVING_BITS)
    chosen = np.argsort(-scores, axis=1, kind="stable")[:, : settings["chosen"]]
    weights = np.zeros_like(scores)
    for own, best, row in zip(shares, chosen, weights, strict=True):
        total = (own if settings["among_all"] else own[best]).sum()
        row[best] = [round_divide(share << 24, total) for share in own[best]]
    step.note("chosen", chosen, ("rank",), 16, signed=False)
    step.note("shares", shares, ("channel",), 32)
    return weights
