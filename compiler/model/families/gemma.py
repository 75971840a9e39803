"""Gemma 3 and 4, which have a norm after each half of a block too, and two kinds of attention."""

import math
from dataclasses import replace

from ..architecture import Architecture, Attention
from ..rotary import read_rotary
from ..settings import Settings
from .llama import (
    FULL,
    SLIDING,
    activation,
    attention_parts,
    heads_of,
    kinds,
    mlp_parts,
    norm_parts,
    rope,
    windows_by_kind,
)
from .mixtures import FUSED_NAMES, experts_stored, read_mixture, with_experts
from .stored import Family, Stored, vector

NORMS = {
    "attention_norm": "input_layernorm",
    "attended_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "down_norm": "post_feedforward_layernorm",
}
NORMS_WITH_EXPERTS = {
    "shared_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "mixed_norm": "post_feedforward_layernorm_2",
}


def _family(settings: Settings, attention: list[Attention], neurons: list[int]) -> Family:
    width, context = settings.need("hidden_size"), settings.need("max_position_embeddings")
    ropes = {kind: rope(settings).nested(kind) for kind in (SLIDING, FULL)}
    for unused in ropes.keys() - kinds(settings):
        ropes[unused].ignore("*")
    attention = [
        own._replace(window=window, rotary=read_rotary(ropes[kind], own.head_width, context))
        for own, window, kind in zip(
            attention, windows_by_kind(settings), kinds(settings), strict=True
        )
    ]
    a = Architecture(
        *(settings.need("vocab_size"), context, width, max(neurons), attention),
        *(activation(settings, "hidden_activation"), settings.need("rms_norm_eps", float)),
        embedding_scale=math.sqrt(width),
        logit_limit=settings.take("final_logit_softcapping", None, float),
    )
    biases, norms = (settings.take("attention_bias", False),) * 2, norm_parts(width, **NORMS)
    blocks = [
        {**attention_parts(own, width, biases, True), **mlp_parts("mlp", width, count), **norms}
        for own, count in zip(attention, neurons, strict=True)
    ]
    tied = settings.take("tie_word_embeddings", False)
    return Family(a, blocks, norm_parts(width, norm="norm"), tied)


def gemma3(settings: Settings) -> Family:
    own = heads_of(settings)._replace(scale=settings.need("query_pre_attn_scalar", float) ** -0.5)
    depth = len(kinds(settings))
    family = _family(settings, [own] * depth, [settings.need("intermediate_size")] * depth)
    return replace(family, architecture=replace(family.architecture, norm_offset=1.0))


def gemma4(settings: Settings) -> Family:
    if settings.take("use_bidirectional_attention", "vision") != "vision":
        raise settings.refusal("use_bidirectional_attention", "text must attend only to the past")
    inputs = _count(settings, "hidden_size_per_layer_input")
    attention, side = _attention_of_gemma4(settings, inputs * len(kinds(settings)))
    neurons, wider = settings.need("intermediate_size"), settings.take("use_double_wide_mlp", False)
    family = _family(
        settings, attention, [neurons << (wider and own.makes == "q") for own in attention]
    )
    scale = {"scale": vector("layer_scalar", 1, suffix="")}
    family = replace(
        family,
        architecture=replace(family.architecture, block_inputs=inputs, side=side),
        blocks=[{**block, **scale} for block in family.blocks],
    )
    if settings.take("enable_moe_block", False):
        family = _with_experts(family, settings)
    if inputs:
        family = _with_block_inputs(family, settings)
    settings.ignore("vocab_size_per_layer_input", "*_experts", "moe_intermediate_size")
    return family


def _count(settings: Settings, key: str) -> int:
    return int(settings.need(key)) if settings.given.get(key) else 0


def _attention_of_gemma4(settings: Settings, side: int) -> tuple[list[Attention], int]:
    """Each block's, and the side channels once the shared keys and values follow these."""
    usual, which, found = heads_of(settings)._replace(scale=1.0), kinds(settings), []
    changes, alike = settings.nested("per_layer_config"), settings.take("attention_k_eq_v", False)
    by_block = {int(key): changes.nested(key) for key in changes.given}
    for index, kind in enumerate(which):
        changed = by_block.get(index, Settings({}))
        found.append(
            usual._replace(
                head_width=changed.take("head_dim", usual.head_width),
                key_heads=changed.take("num_key_value_heads", usual.key_heads),
                normed_values=True,
                makes="qk" if alike and kind == FULL else "qkv",
            )
        )
    for changed in by_block.values():
        changed.refuse_unused()

    first = len(which) - _count(settings, "num_kv_shared_layers")
    if first <= 0 or not set(which[first:]) <= set(which[:first]):
        raise settings.refusal("num_kv_shared_layers", "a block would have no keys to share")
    for kind in sorted(set(which[first:])):
        alike_blocks = [index for index, own in enumerate(which) if own == kind]
        source = max(index for index in alike_blocks if index < first)
        found[source] = own = found[source]._replace(shared_at=side)
        for index in (index for index in alike_blocks if index >= first):
            found[index] = own._replace(makes="q")
        side += 2 * own.key_heads * own.head_width
    return found, side


def _with_experts(family: Family, settings: Settings) -> Family:
    width = family.architecture.width
    mixture = read_mixture(settings, "moe_intermediate_size", "num_experts", "top_k_experts")
    parts = {
        **experts_stored(width, mixture, "router.proj", "experts", FUSED_NAMES),
        **norm_parts(width, **NORMS_WITH_EXPERTS),
        "router_norm": vector("router.scale", width, suffix="", factor=width**-0.5),
        "expert_scales": vector("router.per_expert_scale", mixture.experts, suffix=""),
    }
    return with_experts(family, mixture, [parts], keeps_mlp=True)


def _with_block_inputs(family: Family, settings: Settings) -> Family:
    a = family.architecture
    if settings.need("vocab_size_per_layer_input") != a.vocabulary:
        raise settings.refusal("vocab_size_per_layer_input", f"there are {a.vocabulary} tokens")
    parts = {
        "side gate": Stored({"per_layer_input_gate": (a.block_inputs, a.width)}),
        "side out": Stored({"per_layer_projection": (a.width, a.block_inputs)}),
        "side_norm": vector("post_per_layer_input_norm", a.width),
    }
    every = a.embedding_width - a.width
    outer = {
        "side_projection": Stored({"per_layer_model_projection": (every, a.width)}),
        "side_norm": vector("per_layer_projection_norm", a.block_inputs),
    }
    return replace(
        family,
        architecture=replace(a, embedding_scale=1.0),
        blocks=[{**block, **parts} for block in family.blocks],
        outer={**family.outer, **outer},
        side_embedding="embed_tokens_per_layer",
    )
