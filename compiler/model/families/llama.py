"""Llama, from which most families differ in a few parts, and its nearest relatives."""

from collections.abc import Callable
from dataclasses import replace

from ...graph.block_ops import ACTIVATIONS, Activation
from ..architecture import Architecture, Attention
from ..rotary import read_rotary
from ..settings import Settings
from .stored import Block, Family, Stored, vector

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
Biases = tuple[str | bool, str | bool, str | bool]
"""Of the queries, keys and values, of attention's output, and of the MLP: each fixed, or the name
of a setting."""
IN_ATTENTION: Biases = "attention_bias", "attention_bias", False
ANYWHERE: Biases = "attention_bias", "attention_bias", "mlp_bias"


def activation(settings: Settings, key: str = "hidden_act") -> Activation:
    if (name := settings.need(key, str)) not in ACTIVATIONS:
        raise settings.refusal(key, f"hdcc implements {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def kinds(settings: Settings, other: str = SLIDING) -> list[str]:
    found: list[str] = settings.need("layer_types", list)
    depth = settings.need("num_hidden_layers")
    if len(found) != depth or any(kind not in (other, FULL) for kind in found):
        raise settings.refusal("layer_types", f"each block's must be {other} or {FULL}")
    return found


def no_windows(settings: Settings) -> list[int]:
    return [0] * int(settings.need("num_hidden_layers"))


def one_window(settings: Settings) -> list[int]:
    settings.ignore("use_sliding_window")  # The class has cleared the window if this is off.
    return [settings.take("sliding_window", 0)] * int(settings.need("num_hidden_layers"))


def windows_by_kind(settings: Settings) -> list[int]:
    # The class has turned these into `layer_types` and `sliding_window`.
    settings.ignore("use_sliding_window", "max_window_layers", "sliding_window_pattern")
    window = settings.take("sliding_window", 0)
    return [window if kind == SLIDING else 0 for kind in kinds(settings)]


def rope(settings: Settings) -> Settings:
    # The class has copied these into `rope_parameters`, where they count.
    settings.ignore("original_max_position_embeddings", "partial_rotary_factor", "rope_theta")
    return settings.nested("rope_parameters")


def heads_of(settings: Settings) -> Attention:
    heads = settings.need("num_attention_heads")
    size = settings.take("head_dim", settings.need("hidden_size") // heads)
    return Attention(heads, settings.need("num_key_value_heads"), size, max(size, 1) ** -0.5)


def attention_parts(
    own: Attention, width: int, biases: tuple[bool, bool] = (False, False), norms: bool = False
) -> Block:
    rows = dict(zip(own.makes, own.widths, strict=False))
    parts = {
        "qkv": Stored({f"self_attn.{n}_proj": (rows[n], width) for n in rows}, biases[0]),
        "out": Stored({"self_attn.o_proj": (width, rows["q"])}, biases[1]),
    }
    normed = [name for name in ("query", "key") if norms and name[0] in rows]
    return parts | {f"{n}_norm": vector(f"self_attn.{n[0]}_norm", own.head_width) for n in normed}


def mlp_parts(
    module: str, width: int, neurons: int, names: str = "gate_proj up_proj down_proj"
) -> dict[str, Stored]:
    """`names` are those of the first matrix, whole or in halves, and then of the second."""
    *first, second = names.split()
    return {
        "up": Stored({f"{module}.{name}": (2 * neurons // len(first), width) for name in first}),
        "down": Stored({f"{module}.{second}": (width, neurons)}),
    }


def norm_parts(width: int, **names: str) -> Block:
    return {part: vector(name, width) for part, name in names.items()}


def llama(
    settings: Settings,
    *,
    windows: Callable[[Settings], list[int]] = no_windows,
    biases: Biases = (False, False, False),
    head_norms: bool = False,
    partial_rope: bool = False,
    neurons: str = "intermediate_size",
) -> Family:
    """The keywords are what differs among its relatives."""
    width, context = settings.need("hidden_size"), settings.need("max_position_embeddings")
    own, intermediate = heads_of(settings), settings.need(neurons)
    rotary = read_rotary(rope(settings), own.head_width, context, partial=partial_rope)
    attention = [own._replace(window=window, rotary=rotary) for window in windows(settings)]
    a = Architecture(
        *(settings.need("vocab_size"), context, width, intermediate, attention),
        *(activation(settings), settings.need("rms_norm_eps", float)),
    )
    qkv, out, mlp = (settings.take(b, False) if isinstance(b, str) else b for b in biases)
    block = {
        **attention_parts(own, width, (qkv, out), head_norms),
        **{n: part._replace(bias=mlp) for n, part in mlp_parts("mlp", width, intermediate).items()},
        **norm_parts(width, attention_norm="input_layernorm", mlp_norm="post_attention_layernorm"),
    }
    tied = settings.take("tie_word_embeddings", False)
    return Family(a, [block] * len(attention), norm_parts(width, norm="norm"), tied)


def with_attention(family: Family, change: Callable[[int, Attention], Attention]) -> Family:
    a = family.architecture
    own = [
        change(n, one) if isinstance(one, Attention) else one for n, one in enumerate(a.attention)
    ]
    return replace(family, architecture=replace(a, attention=own))


def phi3(settings: Settings) -> Family:
    family = llama(settings, windows=one_window, partial_rope=True)
    a = family.architecture
    qkv = Stored({"self_attn.qkv_proj": (sum(a.attention[0].widths), a.width)})
    fused = mlp_parts("mlp", a.width, a.intermediate_size, "gate_up_proj down_proj")
    return family.with_parts({"qkv": qkv} | fused)


def smollm3(settings: Settings) -> Family:
    """Some blocks have no RoPE."""
    family = llama(settings, windows=windows_by_kind, biases=ANYWHERE)
    settings.ignore("no_rope_layer_interval")  # The class has turned it into the list.
    if len(rotated := settings.need("no_rope_layers", list)) < len(family.blocks):
        raise settings.refusal("no_rope_layers", "it needs an entry for each block")
    return with_attention(family, lambda n, own: own if rotated[n] else own._replace(rotary=None))
