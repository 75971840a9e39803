"""GPT-2 and GPT-NeoX, whose blocks have LayerNorms, and MLPs with no gate."""

from typing import Any

from ..architecture import Architecture, Attention
from ..rotary import read_rotary
from ..settings import Settings
from .llama import activation, rope
from .stored import Block, Family, Stored, vector


def _blocks(names: str, a: Architecture, heads: int, bias: bool, *layouts: Any) -> list[Block]:
    """From the names of a block's six modules. `bias` is that of attention's two."""
    shapes = {
        "attention_norm": (a.width,),
        "qkv": (3 * a.width, a.width),
        "out": (a.width, a.width),
        "mlp_norm": (a.width,),
        "up": (a.intermediate_size, a.width),
        "down": (a.width, a.intermediate_size),
    }
    block = {
        part: Stored(
            {name: shape}, bias or part not in ("qkv", "out"), layouts[part != "qkv"], heads=heads
        )
        for (part, shape), name in zip(shapes.items(), names.split(), strict=True)
    }
    return [block] * len(a.attention)


def gpt2(settings: Settings) -> Family:
    width, heads, context = map(settings.need, ("n_embd", "n_head", "n_positions"))
    if width % heads:
        raise settings.refusal("n_head", f"it must divide n_embd, which is {width}")
    scale = (width // heads) ** -0.5 if settings.need("scale_attn_weights", bool) else 1.0
    fading = settings.take("scale_attn_by_inverse_layer_idx", False)
    scales = (scale / (1 + index * fading) for index in range(settings.need("n_layer")))
    a = Architecture(
        *(settings.need("vocab_size"), context, width, settings.take("n_inner", 4 * width)),
        [Attention(heads, heads, width // heads, own) for own in scales],
        activation(settings, "activation_function"),
        settings.need("layer_norm_epsilon", float),
        gated=False,
        centred=True,
    )
    names = "ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj"
    blocks = _blocks(names, a, heads, True, "transposed", "transposed")
    outer = {
        "norm": vector("ln_f", width, bias=True),
        "positions": Stored({"wpe": (context, width)}),
    }
    tied = settings.take("tie_word_embeddings", False)
    in_mlx = {"blocks": _blocks(names, a, heads, True, "plain", "plain")}
    return Family(a, blocks, outer, tied, "h", "wte", in_mlx=in_mlx)


def neox(settings: Settings) -> Family:
    width, heads = settings.need("hidden_size"), settings.need("num_attention_heads")
    size, context = width // heads, settings.need("max_position_embeddings")
    if settings.take("head_dim", size) != size:
        raise settings.refusal("head_dim", f"this family's heads have {size} channels")
    rotary = read_rotary(rope(settings), size, context, partial=True)
    a = Architecture(
        *(settings.need("vocab_size"), context, width, settings.need("intermediate_size")),
        [Attention(heads, heads, size, size**-0.5, 0, rotary)] * settings.need("num_hidden_layers"),
        activation(settings),
        settings.need("layer_norm_eps", float),
        gated=False,
        centred=True,
        parallel=settings.need("use_parallel_residual", bool),
    )
    names = (
        "input_layernorm attention.query_key_value attention.dense "
        "post_attention_layernorm mlp.dense_h_to_4h mlp.dense_4h_to_h"
    )
    blocks = _blocks(names, a, heads, settings.need("attention_bias", bool), "by head", "plain")
    outer = {"norm": vector("final_layer_norm", width, bias=True)}
    tied = settings.take("tie_word_embeddings", False)
    return Family(a, blocks, outer, tied, "layers", "embed_in", "embed_out", in_mlx={"prefix": "h"})
