"""Qwen3.5 and LFM2, some of whose blocks have something else in the place of attention."""

from collections.abc import Sequence
from dataclasses import replace

from ...graph.block_ops import SILU
from ..architecture import ROUTER, Architecture, BindingMemory, Mixer, ShortConvolution
from ..rotary import read_rotary
from ..settings import Settings
from .llama import (
    FULL,
    IN_ATTENTION,
    LINEAR,
    attention_parts,
    heads_of,
    kinds,
    llama,
    mlp_parts,
    norm_parts,
    rope,
    with_attention,
)
from .mixtures import read_mixture, usual_forms, with_experts
from .stored import Block, Family, Stored, vector

OF_ATTENTION = "qkv", "out", "query_norm", "key_norm"


def with_mixer(family: Family, which: Sequence[str], mixer: Mixer, parts: Block) -> Family:
    """In the place of attention, in each block whose kind is not that."""
    a, blocks = family.architecture, list(family.blocks)
    attention = list(a.attention)
    for index in (index for index, kind in enumerate(which) if kind != FULL):
        kept = {name: own for name, own in blocks[index].items() if name not in OF_ATTENTION}
        attention[index], blocks[index] = mixer, {**kept, **parts}
    return replace(family, architecture=replace(a, attention=attention), blocks=blocks)


def as_in_mlx(family: Family) -> Family:
    """MLX stores a convolution transposed."""
    for stored in (block["convolution"] for block in family.blocks if "convolution" in block):
        turned = {name: (rows, taps, 1) for name, (rows, _, taps) in stored.shapes.items()}
        blocks = family.with_parts({"convolution": stored._replace(shapes=turned)}).blocks
        return replace(family, in_mlx={"blocks": blocks})
    return family


def memory_parts(module: str, own: BindingMemory, width: int) -> dict[str, Stored]:
    return {
        "convolution": Stored({f"{module}.conv1d": (2 * own.keys + own.values, 1, own.taps)}),
        "log_rates": vector(f"{module}.A_log", own.heads, suffix=""),
        "rate_bias": vector(f"{module}.dt_bias", own.heads, suffix=""),
        "recalled_norm": vector(f"{module}.norm", own.value_width if own.corrects else own.values),
        "out": Stored({f"{module}.out_proj": (width, own.values)}),
    }


def qwen3_5(settings: Settings, experts: bool = False) -> Family:
    """Qwen3, with gated attention in some blocks, and the gated delta rule in the others."""
    # Its RoPE shares a head's pairs among three axes, on all of which text has the same position.
    rope(settings).ignore("mrope_section", "mrope_interleaved")
    settings.ignore("full_attention_interval")  # The class has turned it into `layer_types`.
    neurons = "shared_expert_" * experts + "intermediate_size"
    family = llama(
        settings, biases=IN_ATTENTION, head_norms=True, partial_rope=True, neurons=neurons
    )
    family = with_attention(family, lambda _, own: own._replace(gated=True))
    a, qkv, heads = family.architecture, family.blocks[0]["qkv"], heads_of(settings)
    queries = {"self_attn.q_proj": (2 * heads.widths[0], a.width)}
    gated = Stored({**qkv.shapes, **queries}, qkv.bias, "gated", heads=heads.heads)

    sizes = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    own = BindingMemory._make([*(settings.need(f"linear_{key}") for key in sizes), True])
    rows = dict(zip(("qkv", "z", "b", "a"), own.widths, strict=True))
    parts = memory_parts("linear_attn", own, a.width)
    parts["qkv"] = Stored({f"linear_attn.in_proj_{n}": (rows[n], a.width) for n in rows})
    family = with_mixer(family.with_parts({"qkv": gated}), kinds(settings, LINEAR), own, parts)
    family = as_in_mlx(_with_shared_expert(family, settings) if experts else family)
    a = family.architecture  # MLX stores the norms' weights with the 1 added already.
    in_mlx = {**family.in_mlx, "architecture": a}
    return replace(family, architecture=replace(a, norm_offset=1.0), in_mlx=in_mlx)


def _with_shared_expert(family: Family, settings: Settings) -> Family:
    """The shared expert is the block's own MLP. Its gate is one more row of the router."""
    a, mixture = family.architecture, read_mixture(settings, "moe_intermediate_size", "num_experts")
    forms = usual_forms(a.width, mixture)
    for form in forms:
        form[ROUTER] = Stored({**form[ROUTER].shapes, "mlp.shared_expert_gate": (1, a.width)})
    shared = mlp_parts("mlp.shared_expert", a.width, a.intermediate_size)
    return with_experts(family.with_parts(shared), mixture, forms, keeps_mlp=True)


def lfm2(settings: Settings) -> Family:
    width, context = settings.need("hidden_size"), settings.need("max_position_embeddings")
    neurons, which = settings.need("intermediate_size"), kinds(settings, "conv")
    multiple, factor = (
        settings.need("block_multiple_of"),
        settings.take("block_ffn_dim_multiplier", None, float),
    )
    if settings.take("block_auto_adjust_ff_dim", False):
        neurons = 2 * neurons // 3
        neurons = -(-int(factor * neurons) // multiple) * multiple if factor else neurons
    settings.ignore("full_attn_idxs")  # The class has turned it into `layer_types`.
    own = heads_of(settings)
    own = own._replace(rotary=read_rotary(rope(settings), own.head_width, context))
    shape = settings.need("vocab_size"), context, width, neurons
    a = Architecture(*shape, [own] * len(which), SILU, settings.need("norm_eps", float))
    block = {
        **attention_parts(own, width),
        "out": Stored({"self_attn.out_proj": (width, own.widths[0])}),
        **norm_parts(
            own.head_width, query_norm="self_attn.q_layernorm", key_norm="self_attn.k_layernorm"
        ),
        **norm_parts(width, attention_norm="operator_norm", mlp_norm="ffn_norm"),
        **mlp_parts("feed_forward", width, neurons, "w1 w3 w2"),
    }
    tied = settings.take("tie_word_embeddings", False)
    family = Family(a, [block] * len(which), norm_parts(width, norm="embedding_norm"), tied)
    taps, bias = settings.need("conv_L_cache"), settings.take("conv_bias", False)
    parts = {
        "qkv": Stored({"conv.in_proj": (3 * width, width)}, bias),
        "convolution": Stored({"conv.conv": (width, 1, taps)}, bias),
        "out": Stored({"conv.out_proj": (width, width)}, bias),
    }
    return as_in_mlx(with_mixer(family, which, ShortConvolution(width, taps), parts))
