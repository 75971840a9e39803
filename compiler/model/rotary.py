"""The frequencies of RoPE, under each kind of scaling."""

import math

import numpy as np

from ..graph.block_ops import Rotary
from ..graph.ops import Array
from .settings import Settings


def read_rotary(rope: Settings, head_width: int, context: int, partial: bool = False) -> Rotary:
    """From `rope_parameters`. A family that is not `partial` applies RoPE to whole heads."""
    kind = rope.need("rope_type", str)
    rope.ignore("type")  # This is the older name of `rope_type`.
    if kind == "proportional":
        return _proportional(rope, head_width)
    # transformers reads the share of channels only where the family can use it, or for scaling.
    unread = kind == "default" and not partial and rope.given.get("partial_rotary_factor") != 1
    share = 1.0 if unread else rope.take("partial_rotary_factor", 1.0)
    if share != 1 and not partial:
        raise rope.refusal("partial_rotary_factor", "this family applies RoPE to whole heads")
    rotated = int(head_width * share)
    if rotated % 2 or not 0 < rotated <= head_width:
        raise rope.refusal("partial_rotary_factor", f"that is {rotated} of {head_width} channels")
    base = rope.need("rope_theta", float)
    plain = base ** (-np.arange(0, rotated, 2) / rotated)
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
        case "longrope":
            rotary = _longrope(rope, plain, trained, context)
        case _:
            known = "default, linear, llama3, yarn, longrope and proportional"
            raise rope.refusal("rope_type", f"hdcc implements {known}")
    if rotary.amplitude > 3.9:
        raise rope.refusal("attention_factor", "hdcc takes one of at most 3.9")
    return rotary


def _longrope(rope: Settings, plain: Array, trained: int, context: int) -> Rotary:
    """Past the trained context, transformers changes the earlier tokens' frequencies too."""
    rope.ignore("long_factor")
    factors = rope.need("short_factor", list)
    if len(factors) != len(plain) or not all(type(n) in (int, float) and n > 0 for n in factors):
        raise rope.refusal("short_factor", f"it must be {len(plain)} numbers above zero")
    stretch = math.log(max(rope.take("factor", context / trained), 1)) / math.log(max(trained, 2))
    return Rotary(plain / factors, rope.take("attention_factor", math.sqrt(1 + stretch)), trained)


def _proportional(rope: Settings, head_width: int) -> Rotary:
    """The slowest pairs stand still."""
    pairs = np.arange(head_width // 2)
    moving = pairs < rope.take("partial_rotary_factor", 1.0) * head_width // 2
    plain = rope.need("rope_theta", float) ** (-2 * pairs / head_width)
    return Rotary(plain * moving / rope.take("factor", 1.0))


def _blend(plain: Array, factor: float, kept: Array) -> Array:
    """Each frequency stays where `kept` is 1, and is slowed by `factor` where it is 0."""
    return plain * (1 / factor + (1 - 1 / factor) * np.clip(kept, 0, 1))


def _yarn(rope: Settings, plain: Array, base: float, trained: int, context: int) -> Rotary:
    factor = rope.take("factor", context / trained)

    if base == 1:
        raise rope.refusal("rope_theta", "YaRN divides by its logarithm")

    def pair_that_turns(times: float) -> float:
        """The index of the pair of channels that turns so many times in the trained context."""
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
    return Rotary(_blend(plain, factor, kept), rope.take("attention_factor", amplitude))
