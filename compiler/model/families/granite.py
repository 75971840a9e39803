"""Granite 3 and 4: Llama with four multipliers, and perhaps experts and Mamba-2 blocks."""

import math
from dataclasses import replace

from ..architecture import EXPERT_MAPS, BindingMemory
from ..settings import Settings
from .hybrids import as_in_mlx, memory_parts, with_mixer
from .llama import ANYWHERE, IN_ATTENTION, LINEAR, kinds, llama, mlp_parts, with_attention
from .mixtures import (
    FUSED_NAMES,
    MLX_MODULE,
    USUAL_NAMES,
    experts_stored,
    read_mixture,
    with_experts,
)
from .stored import Family, Stored, vector

LINEARS = "input_linear output_linear"


def dense(settings: Settings) -> Family:
    return _multiplied(llama(settings, biases=ANYWHERE), settings)


def with_only_experts(settings: Settings) -> Family:
    return _multiplied(_with_experts(llama(settings, biases=IN_ATTENTION), settings), settings)


def hybrid(settings: Settings) -> Family:
    """Granite 4. Every block has an MLP of its own, beside any experts."""
    family = llama(settings, biases=IN_ATTENTION, neurons="shared_intermediate_size")
    a = family.architecture
    family = family.with_parts(mlp_parts("shared_mlp", a.width, a.intermediate_size, LINEARS))
    if settings.take("position_embedding_type", "") != "rope":
        family = with_attention(family, lambda _, own: own._replace(rotary=None))
    if LINEAR in (which := kinds(settings, LINEAR)):
        family = _with_mamba(family, which, settings)
    if settings.given["num_local_experts"]:
        family = _with_experts(family, settings, keeps_mlp=True)
    settings.ignore(
        "mamba_*", "time_step_limit", "intermediate_size", "num_experts_per_tok", "*router_*"
    )
    return as_in_mlx(_multiplied(family, settings))


def _multiplied(family: Family, settings: Settings) -> Family:
    names = "attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"
    attention, embedding, residual, logits = (settings.need(name, float) for name in names)
    family = with_attention(family, lambda _, own: own._replace(scale=attention))
    family = replace(family, architecture=replace(family.architecture, embedding_scale=embedding))
    return family.scaled(residual, "out", "down", EXPERT_MAPS[1]).scaled(1 / logits, "norm")


def _with_experts(family: Family, settings: Settings, keeps_mlp: bool = False) -> Family:
    mixture, module = read_mixture(settings), "block_sparse_moe"
    ways = (
        (".layer", module, LINEARS),
        ("", f"{module}.experts", FUSED_NAMES),
        (".layer", f"{module}.{MLX_MODULE}", USUAL_NAMES),
    )
    width = family.architecture.width
    forms = [experts_stored(width, mixture, f"{module}.router{end}", *way) for end, *way in ways]
    return with_experts(family, mixture, forms, keeps_mlp)


def _with_mamba(family: Family, which: list[str], settings: Settings) -> Family:
    if list(settings.take("time_step_limit", None, list | tuple) or ()) != [0, math.inf]:
        raise settings.refusal("time_step_limit", "hdcc implements only steps with no limit")
    sizes = "n_heads", "n_groups", "d_state", "d_head", "d_conv"
    own = BindingMemory._make([*(settings.need(f"mamba_{key}") for key in sizes), False])
    width, bias = family.architecture.width, settings.take("mamba_proj_bias", False)
    parts = memory_parts("mamba", own, width)
    parts |= {
        "qkv": Stored({"mamba.in_proj": (sum(own.widths), width)}, bias),
        "out": parts["out"]._replace(bias=bias),
        "convolution": parts["convolution"]._replace(bias=settings.take("mamba_conv_bias", False)),
        "skip": vector("mamba.D", own.heads, suffix=""),
    }
    return with_mixer(family, which, own, parts)
