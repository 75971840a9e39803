"""Each family's settings, and the names of its tensors. A new one is a row of `FAMILIES`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from ..graph.block_ops import ACTIVATIONS, Activation, Rotary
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
    """`norm`, the last one, and any `positions`."""
    embedding: str
    head: str
    tied: bool
    delta_net_block: Mapping[str, Stored] = field(default_factory=dict)
    """In the place of `block`, for one that has an association."""
    in_mlx: Mapping[str, Any] = field(default_factory=dict)
    """The fields that differ where MLX saved it."""

    def stored(self, index: int) -> tuple[Mapping[str, Stored], str]:
        """A block's parts, and what their names begin with."""
        associates = isinstance(self.architecture.attention[index], DeltaNet)
        return self.delta_net_block if associates else self.block, f"{self.blocks}.{index}."


def _activation(settings: Settings, key: str, default: str) -> Activation:
    if (name := settings.take(key, default)) not in ACTIVATIONS:
        raise settings.refusal(key, f"hdcc implements {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _rope(settings: Settings, base: float, key: str = "rope_theta") -> Any:
    """The rotary settings, from wherever the checkpoint's version of transformers kept them."""
    newer, older = settings.take("rope_parameters", {}), settings.take("rope_scaling", {})
    return {"rope_theta": settings.take(key, base)} | (older or newer)


def _kinds(settings: Settings, default: list[str], other: str = SLIDING) -> list[str]:
    kinds: list[str] = settings.take("layer_types", default)
    if len(kinds) != len(default) or any(kind not in (other, FULL) for kind in kinds):
        raise settings.refusal("layer_types", f"each block's must be {other} or {FULL}")
    return kinds


Windows = Callable[[Settings, int], list[int]]


def _no_windows(settings: Settings, depth: int) -> list[int]:
    return [0] * depth


def _one_window(settings: Settings, depth: int) -> list[int]:
    return [
        settings.take("sliding_window", 0 if "sliding_window" in settings.given else 4096)
    ] * depth


def _later_windows(settings: Settings, depth: int) -> list[int]:
    window = _one_window(settings, 1)[0] * settings.take("use_sliding_window", False)
    settings.ignore("max_window_layers")  # it may be 0
    first = settings.given.get("max_window_layers", 28)
    kinds = _kinds(settings, [SLIDING if window and i >= first else FULL for i in range(depth)])
    return [window if kind == SLIDING else 0 for kind in kinds]


def _llama(
    settings: Settings,
    *,
    context: int,
    windows: Windows = _no_windows,
    head_width: int | None = None,
    key_heads: int | None = None,
    biases: tuple[str | bool, str | bool, str | bool] = (False, False, False),
    head_norms: bool = False,
    gemma: bool = False,
    read_rope: Callable[[Settings, Any, int, int], Rotary] | None = None,
) -> Family:
    """The keywords are what differs among its relatives. `biases` are those of the queries, keys
    and values, of attention's output, and of the MLP: each fixed, or the name of a setting."""
    width, depth = settings.need("hidden_size"), settings.need("num_hidden_layers")
    heads, hidden = settings.need("num_attention_heads"), settings.need("intermediate_size")
    shared = "num_key_value_heads" not in settings.given and key_heads
    key_heads = settings.take("num_key_value_heads", shared or heads)
    size = settings.take("head_dim", head_width or width // heads)
    context = settings.take("max_position_embeddings", context)
    if gemma:
        attention = _gemma_attention(settings, depth, size, context)
        activation = _activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    else:
        rotary = (read_rope or _whole_heads)(settings, _rope(settings, 10_000.0), size, context)
        attention = [Attention(size**-0.5, window, rotary) for window in windows(settings, depth)]
        activation = _activation(settings, "hidden_act", "silu")
    vocabulary, epsilon = settings.need("vocab_size"), settings.take("rms_norm_eps", 1e-6)
    shape = vocabulary, context, width, hidden, heads, key_heads, size
    architecture = Architecture(*shape, attention, activation, epsilon)

    qkv, out, mlp = (settings.take(b, False) if isinstance(b, str) else b for b in biases)
    rows = {"q": heads * size, "k": key_heads * size, "v": key_heads * size}
    block = {
        "qkv": Stored({f"self_attn.{n}_proj": (rows[n], width) for n in "qkv"}, qkv),
        "out": Stored({"self_attn.o_proj": (width, rows["q"])}, out),
        "up": Stored({f"mlp.{n}_proj": (hidden, width) for n in ("gate", "up")}, mlp),
        "down": Stored({"mlp.down_proj": (width, hidden)}, mlp),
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
    tied, outer = settings.take("tie_word_embeddings", gemma), {"norm": Stored({"norm": (width,)})}
    return Family(architecture, "layers", block, outer, "embed_tokens", "lm_head", tied)


def _whole_heads(settings: Settings, rope: Any, size: int, context: int) -> Rotary:
    """transformers turns every channel of a head in these families, whatever the settings say."""
    for within in settings, Settings(rope, "rope_parameters."):
        if within.take("partial_rotary_factor", 1.0) != 1:
            raise within.refusal("partial_rotary_factor", "this family turns whole heads")
    return read_rotary(rope, size, context)


def _gemma_attention(settings: Settings, depth: int, size: int, context: int) -> list[Attention]:
    every = settings.take("sliding_window_pattern", 6)
    kinds = _kinds(settings, [SLIDING if (i + 1) % every else FULL for i in range(depth)])
    nested = Settings(settings.take("rope_parameters", {}), "rope_parameters.")
    ropes = {
        SLIDING: {"rope_theta": settings.take("rope_local_base_freq", 1e4)}
        | nested.take(SLIDING, {}),
        FULL: {"rope_theta": settings.take("rope_theta", 1e6)} | nested.take(FULL, {}),
    }
    nested.finish()
    ropes[FULL] |= settings.take("rope_scaling", {})
    scale = settings.take("query_pre_attn_scalar", 256.0) ** -0.5
    windows = {SLIDING: settings.take("sliding_window", 4096), FULL: 0}
    rotaries = {kind: _whole_heads(settings, ropes[kind], size, context) for kind in ropes}
    return [Attention(scale, windows[kind], rotaries[kind]) for kind in kinds]


def _text_positions(settings: Settings, rope: Any, size: int, context: int) -> Rotary:
    """Qwen3.5 shares its pairs among three axes, on all of which text has the same position."""
    share = {"partial_rotary_factor": settings.take("partial_rotary_factor", 0.25)}
    own = {key: rope[key] for key in rope if key not in ("mrope_section", "mrope_interleaved")}
    return read_rotary(share | own, size, context)


def _qwen3_5(settings: Settings) -> Family:
    """Qwen3, with gated attention in one block of four, and an association in the others."""
    family = _llama(
        settings, context=32_768, key_heads=4, biases=_SET,
        head_width=256, head_norms=True, read_rope=_text_positions,
    )  # fmt: skip
    sizes = {"num_value_heads": 32, "num_key_heads": 16, "key_head_dim": 128}
    sizes |= {"value_head_dim": 128, "conv_kernel_dim": 4}
    own = DeltaNet(*(settings.take(f"linear_{key}", usual) for key, usual in sizes.items()))
    a, every = family.architecture, settings.take("full_attention_interval", 4)
    usual = [LINEAR if (i + 1) % every else FULL for i in range(len(a.attention))]
    kinds = [own if kind == LINEAR else a.attention[0] for kind in _kinds(settings, usual, LINEAR)]
    a = replace(a, attention=kinds, attention_gated=True)
    for key, only in ("attn_output_gate", (True,)), ("output_gate_type", ("silu", "swish")):
        if settings.take(key, only[0]) not in only:
            raise settings.refusal(key, f"hdcc implements {only[0]}")
    settings.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")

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
    turned = {"convolution": Stored({"linear_attn.conv1d": (rows["qkv"], own.taps, 1)})}
    in_mlx = {
        "architecture": a,
        "delta_net_block": delta_net_block | turned,
    }  # with 1 added to its norms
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
        "up": (a.hidden, a.width),
        "down": (a.width, a.hidden),
    }
    return {
        part: Stored(
            {name: shape}, attention_bias or part not in ("qkv", "out"), layouts[part != "qkv"]
        )
        for (part, shape), name in zip(shapes.items(), names.split(), strict=True)
    }


def _gpt2(settings: Settings) -> Family:
    width, heads, context = map(settings.need, ("n_embd", "n_head", "n_positions"))
    scale = (width // heads) ** -0.5 if settings.take("scale_attn_weights", True) else 1.0
    fading = settings.take("scale_attn_by_inverse_layer_idx", False)
    architecture = Architecture(
        *(settings.need("vocab_size"), context, width, settings.take("n_inner", 4 * width)),
        *(heads, heads, width // heads),
        [Attention(scale / (1 + i * fading), 0, None) for i in range(settings.need("n_layer"))],
        _activation(settings, "activation_function", "gelu_new"),
        settings.take("layer_norm_epsilon", 1e-5),
        gated=False,
        centred=True,
    )
    names = "ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj"
    block = _plain_block(names, architecture, True, "transposed", "transposed")
    outer = {
        "norm": Stored({"ln_f": (width,)}, True),
        "positions": Stored({"wpe": (context, width)}),
    }
    tied = settings.take("tie_word_embeddings", True)
    in_mlx = {"block": _plain_block(names, architecture, True, "plain", "plain")}
    return Family(architecture, "h", block, outer, "wte", "lm_head", tied, in_mlx=in_mlx)


def _neox(settings: Settings) -> Family:
    width, heads = settings.need("hidden_size"), settings.need("num_attention_heads")
    size, context = width // heads, settings.take("max_position_embeddings", 2048)
    settings.ignore("rope_theta", "partial_rotary_factor")  # copies that transformers 4 saved
    rope = {"partial_rotary_factor": settings.take("rotary_pct", 0.25)}
    rotary = read_rotary(rope | _rope(settings, 10_000.0, "rotary_emb_base"), size, context)
    architecture = Architecture(
        *(settings.need("vocab_size"), context, width, settings.need("intermediate_size")),
        *(heads, heads, size),
        [Attention(size**-0.5, 0, rotary)] * settings.need("num_hidden_layers"),
        _activation(settings, "hidden_act", "gelu"),
        settings.take("layer_norm_eps", 1e-5),
        gated=False,
        centred=True,
        parallel=settings.take("use_parallel_residual", True),
    )
    names = (
        "input_layernorm attention.query_key_value attention.dense "
        "post_attention_layernorm mlp.dense_h_to_4h mlp.dense_4h_to_h"
    )
    bias = settings.take("attention_bias", True)
    block = _plain_block(names, architecture, bias, "by head", "plain")
    outer = {"norm": Stored({"final_layer_norm": (width,)}, True)}
    tied = settings.take("tie_word_embeddings", False)
    in_mlx = {"blocks": "h"}
    return Family(
        architecture, "layers", block, outer, "embed_in", "embed_out", tied, in_mlx=in_mlx
    )


_SET = "attention_bias", "attention_bias", False
FAMILIES: dict[str, Callable[[Settings], Family]] = {
    "llama": partial(_llama, context=2048, biases=(*_SET[:2], "mlp_bias")),
    "mistral": partial(_llama, context=131_072, key_heads=8, windows=_one_window),
    "qwen2": partial(
        _llama, context=32_768, key_heads=32, windows=_later_windows, biases=(True, False, False)
    ),
    "qwen3": partial(
        _llama, context=32_768, key_heads=32, windows=_later_windows, biases=_SET,
        head_width=128, head_norms=True,
    ),
    "qwen3_5_text": _qwen3_5,
    "gemma3_text": partial(
        _llama, context=131_072, key_heads=4, biases=_SET,
        head_width=256, head_norms=True, gemma=True,
    ),
    "gpt2": _gpt2,
    "gpt_neox": _neox,
}  # fmt: skip
"""By `model_type`."""


class Multimodal(NamedTuple):
    """A checkpoint whose text model is described under `text_config`."""

    family: str
    unread: tuple[str, ...]
    """Its own settings for the other parts."""
    defaults: Mapping[str, int] = {}
    """Those that its `text_config` may leave out."""


MULTIMODAL = {
    "qwen3_5": Multimodal("qwen3_5_text", ("vision_config", "language_model_only")),
    "gemma3": Multimodal(
        "gemma3_text",
        (
            "vision_config",
            "mm_tokens_per_image",
            *(f"{n}_token_index" for n in ("boi", "eoi", "image")),
        ),
        {"vocab_size": 262_208, "num_attention_heads": 8},
    ),
}

_VISION = dict.fromkeys(("visual", "vision_tower", "multi_modal_projector"), "the vision tower")
UNREAD = {"qwen3_5_text": _VISION | {"mtp": "the multi-token predictor"}, "gemma3_text": _VISION}
"""For each family, the tensors that are no part of its text model, by how their names begin."""

WRAPPERS = ("language_model.", "model.", "language_model.", "transformer.", "gpt_neox.")
