"""The frequencies of rotary positions, under each kind of scaling."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..graph.block_ops import Rotary
from ..graph.ops import Array
from .settings import Settings


def read_rotary(given: Mapping[str, Any], head_width: int, context: int) -> Rotary:
    """`given` holds `rope_parameters`, with the base and the share of channels filled in."""
    rope = Settings(given, "rope_parameters.")
    base, share = rope.need("rope_theta", float), rope.take("partial_rotary_factor", 1.0)
    turning = int(head_width * share)
    if turning % 2 or not 0 < turning <= head_width:
        raise rope.refusal("partial_rotary_factor", f"that is {turning} of {head_width} channels")
    plain = base ** (-np.arange(0, turning, 2) / turning)
    kind = rope.take("rope_type", rope.take("type", "default"))
    trained = rope.take("original_max_position_embeddings", context)
    match kind:
        case "default":
            rotary = Rotary(plain)
        case "linear":
            rotary = Rotary(plain / rope.need("factor", float))
        case "llama3":
            low, high = (rope.need(f"{end}_freq_factor", float) for end in ("low", "high"))
            kept = (trained * plain / (2 * math.pi) - low) / max(high - low, 1e-9)
            rotary = Rotary(_blend(plain, rope.need("factor", float), kept))
        case "yarn":
            rotary = _yarn(rope, plain, base, trained, context)
        case _:
            key = "rope_type" if "rope_type" in given else "type"
            raise rope.refusal(key, "hdcc implements default, linear, llama3 and yarn")
    rope.finish()
    return rotary


def _blend(plain: Array, factor: float, kept: Array) -> Array:
    """Each frequency stays where `kept` is 1, and is slowed by `factor` where it is 0."""
    return plain * (1 / factor + (1 - 1 / factor) * np.clip(kept, 0, 1))


def _yarn(rope: Settings, plain: Array, base: float, trained: int, context: int) -> Rotary:
    factor = rope.take("factor", context / trained)

    def pair_that_turns(times: float) -> float:
        """Within the trained context."""
        return len(plain) * math.log(trained / (times * 2 * math.pi)) / math.log(base)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = map(pair_that_turns, (rope.take("beta_fast", 32.0), rope.take("beta_slow", 1.0)))
    if rope.take("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    kept = 1 - (np.arange(len(plain)) - first) / (last - first or 0.001)
    own, overall = rope.take("mscale", None, float), rope.take("mscale_all_dim", None, float)
    amplitude = sharpening(own) / sharpening(overall) if own and overall else sharpening(1)
    rope.ignore("finetuned")
    amplitude = rope.take("attention_factor", amplitude)
    if amplitude > 3.9:
        raise rope.refusal("attention_factor", "hdcc takes one of at most 3.9")
    return Rotary(_blend(plain, factor, kept), amplitude)
