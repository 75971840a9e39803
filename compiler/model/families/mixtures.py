"""The families whose blocks have experts, and the ways in which checkpoints hold those."""

from collections.abc import Container, Sequence
from dataclasses import replace

from ...graph.block_ops import Activation, sigmoid
from ..architecture import EXPERT_MAPS, ROUTER, Mixture
from ..settings import Settings
from .llama import IN_ATTENTION, llama, mlp_parts, one_window, windows_by_kind
from .stored import Block, Family, Stored, vector

USUAL_NAMES = "gate_proj up_proj down_proj"
FUSED_NAMES = "gate_up_proj down_proj"
MLX_MODULE = "switch_mlp"


def read_mixture(
    settings: Settings,
    neurons: str = "intermediate_size",
    experts: str = "num_local_experts",
    chosen: str = "num_experts_per_tok",
) -> Mixture:
    settings.ignore("output_router_logits", "router_aux_loss_coef", "router_jitter_noise")
    mixture = Mixture(*map(settings.need, (experts, chosen, neurons)))
    if mixture.chosen > mixture.experts:
        raise settings.refusal(chosen, f"there are only {mixture.experts} experts")
    return mixture


def experts_stored(
    width: int, mixture: Mixture, router: str, module: str, names: str = USUAL_NAMES
) -> dict[str, Stored]:
    """transformers' own fused tensors are parameters, and so have no suffix."""
    suffix = "" if names == FUSED_NAMES else ".weight"
    maps = mlp_parts(module, width, mixture.neurons, names).values()
    own = (part._replace(experts=mixture.experts, suffix=suffix) for part in maps)
    routing = Stored({router: (mixture.experts, width)})
    return {ROUTER: routing, **dict(zip(EXPERT_MAPS, own, strict=True))}


def usual_forms(width: int, mixture: Mixture) -> list[dict[str, Stored]]:
    """With each expert apart, as transformers fuses them, and as MLX stacks them."""
    ways = ("experts.{}", USUAL_NAMES), ("experts", FUSED_NAMES), (MLX_MODULE, USUAL_NAMES)
    return [experts_stored(width, mixture, "mlp.gate", f"mlp.{way}", names) for way, names in ways]


def with_experts(
    family: Family,
    mixture: Mixture,
    forms: Sequence[Block],
    keeps_mlp: bool = False,
    dense: Container[int] = (),
) -> Family:
    """In every block but the `dense` ones. `forms` are the ways in which they may be stored."""
    dropped = () if keeps_mlp else ("up", "down")
    blocks = [
        own if index in dense else {**{n: own[n] for n in own if n not in dropped}, **forms[0]}
        for index, own in enumerate(family.blocks)
    ]
    a = replace(family.architecture, mixture=mixture)
    if not any("up" in block for block in blocks):
        a = replace(a, intermediate_size=0)
    return replace(family, architecture=a, blocks=blocks, other_experts=forms[1:])


def mixtral(settings: Settings) -> Family:
    family, mixture = llama(settings, windows=one_window), read_mixture(settings)
    width, module = family.architecture.width, "block_sparse_moe"
    forms = [
        experts_stored(width, mixture, f"{module}.gate", f"{module}.{way}", names)
        for way, names in (("experts.{}", "w1 w3 w2"), (MLX_MODULE, USUAL_NAMES))
    ]
    return with_experts(family, mixture, forms + usual_forms(width, mixture))


def qwen3_moe(settings: Settings) -> Family:
    family = llama(settings, windows=one_window, biases=IN_ATTENTION, head_norms=True)
    count = "num_experts" if "num_experts" in settings.given else "num_local_experts"
    mixture = read_mixture(settings, "moe_intermediate_size", count)
    mixture = mixture._replace(among_all=not settings.take("norm_topk_prob", False))
    listed, step = settings.take("mlp_only_layers", []), settings.need("decoder_sparse_step")
    dense = [n for n in range(len(family.blocks)) if n in listed or (n + 1) % step]
    forms = usual_forms(family.architecture.width, mixture)
    return with_experts(family, mixture, forms, dense=dense)


def gpt_oss(settings: Settings) -> Family:
    """Its attention has sinks, and its experts have biases and an activation of their own."""
    family = llama(settings, windows=windows_by_kind, biases=IN_ATTENTION)
    a, mixture, slope = (
        family.architecture,
        read_mixture(settings),
        settings.need("swiglu_alpha", float),
    )
    if not 1 <= slope <= 4:
        raise settings.refusal("swiglu_alpha", "hdcc takes one from 1 to 4")
    activation = Activation(lambda x: sigmoid(slope * x), 8 if slope > 1.5 else 16)
    a = replace(a, activation=activation, neuron_limit=settings.need("swiglu_limit", float))
    router, up, down = experts_stored(
        a.width, mixture, "mlp.router", "mlp.experts", FUSED_NAMES
    ).values()
    parts = {
        ROUTER: router._replace(bias=True),
        EXPERT_MAPS[0]: up._replace(bias=True, layout="interleaved"),
        EXPERT_MAPS[1]: down._replace(bias=True, layout="transposed"),
        "sinks": vector("self_attn.sinks", settings.need("num_attention_heads"), suffix=""),
    }
    return with_experts(replace(family, architecture=a), mixture, [parts])
