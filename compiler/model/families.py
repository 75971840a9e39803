"""Each family's settings, and the names of its tensors. A new one is a row of `FAMILIES`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from ..graph.block_ops import ACTIVATIONS, Activation
from .decoder import Architecture, Attention, DeltaNet
from .rotary import read_rotary
from .settings import Settings

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


class Stored(NamedTuple):
    """How a checkpoint holds one part."""

    shapes: Mapping[str, tuple[int, ...]]
    """By the names of its modules, whose weights are stacked in this order."""
    bias: bool = False
    layout: Literal["plain", "transposed", "by head", "gated"] = "plain"
    """"By head" has each head's queries, keys and values together, and "gated" its queries and
    their gates."""
    suffix: str = ".weight"


@dataclass(frozen=True)
class Family:
    architecture: Architecture
    blocks: str
    """What the names of a block's tensors begin with, before its number."""
    block: Mapping[str, Stored]
    outer: Mapping[str, Stored]
    """The parts outside the blocks: the final `norm`, and any learned `positions`."""
    embedding: str
    head: str
    tied: bool
    delta_net_block: Mapping[str, Stored] = field(default_factory=dict)
    """In the place of `block`, for one that has the gated delta rule."""
    in_mlx: Mapping[str, Any] = field(default_factory=dict)
    """The fields that differ where MLX saved it."""

    def stored(self, index: int) -> tuple[Mapping[str, Stored], str]:
        """A block's parts, and what their names begin with."""
        linear = isinstance(self.architecture.attention[index], DeltaNet)
        return self.delta_net_block if linear else self.block, f"{self.blocks}.{index}."


def _activation(settings: Settings, key: str) -> Activation:
    if (name := settings.need(key, str)) not in ACTIVATIONS:
        raise settings.refusal(key, f"hdcc implements {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _kinds(settings: Settings, other: str = SLIDING) -> list[str]:
    kinds: list[str] = settings.need("layer_types", list)
    depth = settings.need("num_hidden_layers")
    if len(kinds) != depth or any(kind not in (other, FULL) for kind in kinds):
        raise settings.refusal("layer_types", f"each block's must be {other} or {FULL}")
    return kinds


def _no_windows(settings: Settings) -> list[int]:
    return [0] * int(settings.need("num_hidden_layers"))


def _one_window(settings: Settings) -> list[int]:
    return [settings.take("sliding_window", 0)] * int(settings.need("num_hidden_layers"))


def _windows_by_kind(settings: Settings) -> list[int]:
    # The class has turned these into `layer_types` and `sliding_window`.
    settings.ignore("use_sliding_window", "max_window_layers", "sliding_window_pattern")
    window = settings.take("sliding_window", 0)
    return [window if kind == SLIDING else 0 for kind in _kinds(settings)]


def _llama(
    settings: Settings,
    *,
    windows: Callable[[Settings], list[int]] = _no_windows,
    biases: tuple[str | bool, str | bool, str | bool] = (False, False, False),
    head_norms: bool = False,
    gemma: bool = False,
    partial_rope: bool = False,
) -> Family:
    """The keywords are what differs among its relatives. `biases` are those of the queries, keys
    and values, of attention's output, and of the MLP: each fixed, or the name of a setting."""
    width, intermediate = settings.need("hidden_size"), settings.need("intermediate_size")
    heads, key_heads = settings.need("num_attention_heads"), settings.need("num_key_value_heads")
    size = settings.take("head_dim", width // heads)
    context = settings.need("max_position_embeddings")
    if gemma:
        attention = _gemma_attention(settings, size, context)
    else:
        rotary = read_rotary(_rope(settings), size, context, partial=partial_rope)
        attention = [Attention(size**-0.5, window, rotary) for window in windows(settings)]
    activation = _activation(settings, "hidden_activation" if gemma else "hidden_act")
    shape = settings.need("vocab_size"), context, width, intermediate, heads, key_heads, size
    architecture = Architecture(*shape, attention, activation, settings.need("rms_norm_eps", float))

    qkv, out, mlp = (settings.take(b, False) if isinstance(b, str) else b for b in biases)
    rows = {"q": heads * size, "k": key_heads * size, "v": key_heads * size}
    block = {
        "qkv": Stored({f"self_attn.{n}_proj": (rows[n], width) for n in "qkv"}, qkv),
        "out": Stored({"self_attn.o_proj": (width, rows["q"])}, out),
        "up": Stored({f"mlp.{n}_proj": (intermediate, width) for n in ("gate", "up")}, mlp),
        "down": Stored({"mlp.down_proj": (width, intermediate)}, mlp),
    }
    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    if gemma:
        architecture = replace(architecture, norm_offset=1.0, embedding_scale=math.sqrt(width))
        norms["attended_norm"], norms["mlp_norm"] = norms["mlp_norm"], "pre_feedforward_layernorm"
        norms["down_norm"] = "post_feedforward_layernorm"
    block |= {part: Stored({name: (width,)}) for part, name in norms.items()}
    if head_norms:
        block |= {
            f"{n}_norm": Stored({f"self_attn.{n[0]}_norm": (size,)}) for n in ("query", "key")
        }
    tied, outer = settings.take("tie_word_embeddings", False), {"norm": Stored({"norm": (width,)})}
    return Family(architecture, "layers", block, outer, "embed_tokens", "lm_head", tied)


def _rope(settings: Settings) -> Settings:
    # The class has copied these into `rope_parameters`, where they count.
    settings.ignore("original_max_position_embeddings", "partial_rotary_factor", "rope_theta")
    return settings.nested("rope_parameters")


def _gemma_attention(settings: Settings, size: int, context: int) -> list[Attention]:
    """Sliding blocks and full ones each have their own RoPE."""
    ropes, scale = _rope(settings), settings.need("query_pre_attn_scalar", float) ** -0.5
    rotary = {kind: read_rotary(ropes.nested(kind), size, context) for kind in (SLIDING, FULL)}
    blocks = zip(_windows_by_kind(settings), _kinds(settings), strict=True)
    return [Attention(scale, window, rotary[kind]) for window, kind in blocks]


def _qwen3_5(settings: Settings) -> Family:
    """Qwen3, with gated attention in some blocks, and the gated delta rule in the others."""
    # Its RoPE shares a head's pairs among three axes, on all of which text has the same position.
    _rope(settings).ignore("mrope_section", "mrope_interleaved")
    settings.ignore("full_attention_interval")  # The class has turned it into `layer_types`.
    family = _llama(settings, biases=_SET, head_norms=True, partial_rope=True)
    sizes = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    own, a = DeltaNet(*(settings.need(f"linear_{key}") for key in sizes)), family.architecture
    kinds = [own if kind == LINEAR else a.attention[0] for kind in _kinds(settings, LINEAR)]
    a = replace(a, attention=kinds, attention_gated=True)

    qkv, queries = family.block["qkv"], {"self_attn.q_proj": (2 * a.heads * a.head_width, a.width)}
    block = {**family.block, "qkv": Stored({**qkv.shapes, **queries}, qkv.bias, "gated")}
    rows = {"qkv": 2 * own.keys + own.values, "z": own.values, "b": own.heads, "a": own.heads}
    delta_net_block = {
        part: block[part] for part in ("attention_norm", "mlp_norm", "up", "down")
    } | {
        "qkv": Stored({f"linear_attn.in_proj_{n}": (rows[n], a.width) for n in rows}),
        "convolution": Stored({"linear_attn.conv1d": (rows["qkv"], 1, own.taps)}),
        "log_rates": Stored({"linear_attn.A_log": (own.heads,)}, suffix=""),
        "rate_bias": Stored({"linear_attn.dt_bias": (own.heads,)}, suffix=""),
        "recalled_norm": Stored({"linear_attn.norm": (own.value_width,)}),
        "out": Stored({"linear_attn.out_proj": (a.width, own.values)}),
    }
    # MLX stores the convolution transposed, and its norms' weights with the 1 added already.
    transposed = {"convolution": Stored({"linear_attn.conv1d": (rows["qkv"], own.taps, 1)})}
    in_mlx = {"architecture": a, "delta_net_block": delta_net_block | transposed}
    a = replace(a, norm_offset=1.0)
    return replace(
        family, architecture=a, block=block, delta_net_block=delta_net_block, in_mlx=in_mlx
    )


def _plain_block(names: str, a: Architecture, attention_bias: bool, *layouts: Any) -> Any:
    """A block of two LayerNorms and an MLP with no gate, from the names of its six modules."""
    shapes = {
        "attention_norm": (a.width,),
        "qkv": (3 * a.width, a.width),
        "out": (a.width, a.width),
        "mlp_norm": (a.width,),
        "up": (a.intermediate_size, a.width),
        "down": (a.width, a.intermediate_size),
    }
    return {
        part: Stored(
            {name: shape}, attention_bias or part not in ("qkv", "out"), layouts[part != "qkv"]
        )
        for (part, shape), name in zip(shapes.items(), names.split(), strict=True)
    }


def _gpt2(settings: Settings) -> Family:
    width, heads, context = map(settings.need, ("n_embd", "n_head", "n_positions"))
    if width % heads:
        raise settings.refusal("n_head", f"it must divide n_embd, which is {width}")
    scale = (width // heads) ** -0.5 if settings.need("scale_attn_weights", bool) else 1.0
    fading = settings.take("scale_attn_by_inverse_layer_idx", False)
    architecture = Architecture(
        *(settings.need("vocab_size"), context, width, settings.take("n_inner", 4 * width)),
        *(heads, heads, width // heads),
        [Attention(scale / (1 + i * fading), 0, None) for i in range(settings.need("n_layer"))],
        _activation(settings, "activation_function"),
        settings.need("layer_norm_epsilon", float),
        gated=False,
        centred=True,
    )
    names = "ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj"
    block = _plain_block(names, architecture, True, "transposed", "transposed")
    outer = {
        "norm": Stored({"ln_f": (width,)}, True),
        "positions": Stored({"wpe": (context, width)}),
    }
    tied = settings.take("tie_word_embeddings", False)
    in_mlx = {"block": _plain_block(names, architecture, True, "plain", "plain")}
    return Family(architecture, "h", block, outer, "wte", "lm_head", tied, in_mlx=in_mlx)


def _neox(settings: Settings) -> Family:
    width, heads = settings.need("hidden_size"), settings.need("num_attention_heads")
    size, context = width // heads, settings.need("max_position_embeddings")
    if settings.take("head_dim", size) != size:
        raise settings.refusal("head_dim", f"this family's heads have {size} channels")
    rotary = read_rotary(_rope(settings), size, context, partial=True)
    architecture = Architecture(
        *(settings.need("vocab_size"), context, width, settings.need("intermediate_size")),
        *(heads, heads, size),
        [Attention(size**-0.5, 0, rotary)] * settings.need("num_hidden_layers"),
        _activation(settings, "hidden_act"),
        settings.need("layer_norm_eps", float),
        gated=False,
        centred=True,
        parallel=settings.need("use_parallel_residual", bool),
    )
    names = (
        "input_layernorm attention.query_key_value attention.dense "
        "post_attention_layernorm mlp.dense_h_to_4h mlp.dense_4h_to_h"
    )
    bias = settings.need("attention_bias", bool)
    block = _plain_block(names, architecture, bias, "by head", "plain")
    outer = {"norm": Stored({"final_layer_norm": (width,)}, True)}
    tied = settings.take("tie_word_embeddings", False)
    in_mlx = {"blocks": "h"}
    return Family(
        architecture, "layers", block, outer, "embed_in", "embed_out", tied, in_mlx=in_mlx
    )


_SET = "attention_bias", "attention_bias", False
FAMILIES: dict[str, Callable[[Settings], Family]] = {
    "llama": partial(_llama, biases=(*_SET[:2], "mlp_bias")),
    "mistral": partial(_llama, windows=_one_window),
    "ministral": partial(_llama, windows=_windows_by_kind),
    "qwen2": partial(_llama, windows=_windows_by_kind, biases=(True, False, False)),
    "qwen3": partial(_llama, windows=_windows_by_kind, biases=_SET, head_norms=True),
    "qwen3_5_text": _qwen3_5,
    "gemma3_text": partial(_llama, biases=_SET, head_norms=True, gemma=True),
    "gpt2": _gpt2,
    "gpt_neox": _neox,
}
"""By `model_type`."""

MULTIMODAL = {"qwen3_5": "qwen3_5_text", "gemma3": "gemma3_text"}
"""Checkpoints whose text model is described under `text_config`, with that model's family."""

_VISION = dict.fromkeys(("visual", "vision_tower", "multi_modal_projector"), "the vision tower")
UNREAD = {"qwen3_5_text": _VISION | {"mtp": "the multi-token predictor"}, "gemma3_text": _VISION}
"""For each family, the tensors that are no part of its text model, by how their names begin."""
