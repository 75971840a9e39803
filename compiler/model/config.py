"""From a checkpoint's config.json to its family. transformers supplies every default."""

import math
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...runtime.errors import HdccError
from ...runtime.format.ir import MAX_CHOSEN, MAX_KEY_WIDTH, MAX_ROUTES, MAX_TAPS, MAX_WIDTH
from ...runtime.format.model_file import MAX_CONTEXT, MAX_EXPERTS
from .architecture import Architecture, Attention, BindingMemory
from .checkpoint import CONFIG, read_json
from .families import FAMILIES, MULTIMODAL
from .families.stored import Family
from .mlx import Quantisation
from .packings import SmallFloats, read_quantisation
from .settings import Settings, asking_transformers, matches

MAX_BLOCKS, MAX_HEAD_WIDTH = 512, 1024
LIMITS = {
    "num_hidden_layers": MAX_BLOCKS, "n_layer": MAX_BLOCKS, "head_dim": MAX_HEAD_WIDTH,
    "hidden_size": MAX_WIDTH, "num_attention_heads": MAX_WIDTH, "n_head": MAX_WIDTH,
}  # fmt: skip
"""These are checked first, since lists of their lengths are made, or sizes divided by them."""

BOOKKEEPING = (
    "_*", "architectures", "model_type", "*dtype", "use_cache", "task*", "*_token_id",
    "*_token_index", "*dropout*", "*pdrop", "initializer_range", "*label*", "summary_*",
    "output_attentions", "output_hidden_states", "transformers*", "pretraining_tp",
    "gradient_checkpointing", "n_ctx", "*_implementation", "return_dict*", "is_decoder",
    "tokenizer_class", "reorder_and_upcast_attn", "do_sample", "max_length", "min_length",
    "temperature", "top_[kp]", "typical_p", "num_beam*", "*_penalty", "*ngram_size",
    "num_return_sequences", "chunk_size_feed_forward", "*name_or_path", "problem_type",
    "vision_config", "audio_config", "mm_tokens_per_image", "quantization", "quantization_config",
)  # fmt: skip
"""Settings that transformers itself writes and that change no logit of text, or that are read
elsewhere. They are not worth naming."""
READ_BY_EVERY_FAMILY = {"is_causal": True, "per_layer_config": {}, "configuration_files": []}
"""Settings that no family's class declares, with the one value that hdcc implements."""
IMPLEMENTED = {("gemma4_text", "per_layer_config")}


class Config(NamedTuple):
    kind: str
    """The `model_type` of the text model."""
    family: Family
    quantisation: Quantisation | SmallFloats | None
    passed_over: list[str]
    """The settings that transformers never reads for this family."""


def read_config(folder: Path) -> Config:
    """Refuses what cannot be compiled."""
    whole = Settings(read_json(folder / CONFIG))
    if (kind := whole.take("model_type", "")) not in FAMILIES | MULTIMODAL:
        raise HdccError(
            f"hdcc cannot compile the family {kind or '(config.json names none)'}: "
            f"it compiles {', '.join(FAMILIES | MULTIMODAL)}"
        )
    quantisation = read_quantisation(whole)
    written, passed_over = whole, []
    if kind in MULTIMODAL:
        kind, written, passed_over = MULTIMODAL[kind], *_text_settings(whole)
    if kind == "mistral" and "layer_types" in written.given:
        kind = "ministral"  # AutoConfig does the same.

    settings, declared = _completed(kind, written, folder)
    family = FAMILIES[kind](settings)
    for key in settings.unused():
        if key in declared:
            raise settings.refusal(key, "hdcc does not implement it")
        passed_over.append(settings.prefix + key)
    a = family.architecture
    reaches = (own.rotary.reach for own in a.attention if isinstance(own, Attention) and own.rotary)
    family = replace(family, architecture=replace(a, context=int(min([a.context, *reaches]))))
    _check_sizes(family.architecture)
    return Config(kind, family, quantisation, sorted(passed_over))


def _text_settings(whole: Settings) -> tuple[Settings, list[str]]:
    """A multimodal checkpoint's settings for text, and the others that are passed over."""
    if (text := whole.take("text_config", None, dict)) is None:
        return whole, []  # MLX puts them at the top.
    tied = {"tie_word_embeddings": True} if whole.take("tie_word_embeddings", False) else {}
    whole.ignore(*BOOKKEEPING)
    passed_over = [key for key in whole.unused() if whole.given[key] != text.get(key)]
    return Settings(text | tied, "text_config."), passed_over


def _completed(kind: str, written: Settings, folder: Path) -> tuple[Settings, set[str]]:
    """The settings as the family's class has them, and the keys that the class declares."""
    for key, most in LIMITS.items():
        if written.take(key, 1) > most:
            raise written.refusal(key, f"the limit is {most}")
    fixed = {k: only for k, only in READ_BY_EVERY_FAMILY.items() if (kind, k) not in IMPLEMENTED}
    for key, only in fixed.items():
        if written.take(key, only) != only:
            raise written.refusal(key, "hdcc does not implement it")
    given: dict[str, Any] = {
        key: _with_infinities(value)
        for key, value in written.given.items()
        if not matches(key, *BOOKKEEPING, *fixed)
    }
    with asking_transformers(f"read {folder / CONFIG}") as transformers:
        config = transformers.AutoConfig.for_model(kind, **given)
        if hasattr(config, "rope_parameters"):
            config.standardize_rope_params()  # Its models do so again, with the last word.
        settings = Settings(config.to_dict(), written.prefix)
    settings.ignore(*BOOKKEEPING)
    return settings, {field.name for field in fields(config)}


def _with_infinities(value: Any) -> Any:
    """As transformers writes them in a list."""
    if not isinstance(value, list):
        return value
    return [math.inf if entry == {"__float__": "Infinity"} else entry for entry in value]


def _check_sizes(a: Architecture) -> None:
    sides = [a.width + a.side, a.intermediate_size * (1 + a.gated)]
    limits = [("the context", a.context, MAX_CONTEXT), ("the norms' epsilon", a.epsilon, 1)]
    shared = []
    for own in a.attention:
        sides.append(sum(own.widths))
        if isinstance(own, Attention):
            limits.append(("the width of a head", own.head_width, MAX_HEAD_WIDTH))
        else:
            limits.append(("the length of the convolution", own.taps, MAX_TAPS))
        if isinstance(own, BindingMemory):
            limits.append(("the width of a key of linear attention", own.key_width, MAX_KEY_WIDTH))
        if isinstance(own, Attention | BindingMemory):
            shared.append((own.heads, own.key_heads))
    if mixture := a.mixture:
        sides.append(2 * mixture.neurons)
        limits.append(("the number of a block's experts", mixture.experts, MAX_ROUTES))
        limits.append(
            ("the number of all experts", mixture.experts * len(a.attention), MAX_EXPERTS)
        )
        limits.append(("the number of a token's experts", mixture.chosen, MAX_CHOSEN))
    for what, size, most in *limits, ("the widest matrix's side", max(sides), MAX_WIDTH):
        if not 0 < size <= most:
            raise HdccError(f"{what} is {size:,}, and hdcc takes at most {most:,}")
    for heads, key_heads in shared:
        if heads % key_heads:
            raise HdccError(f"{heads} heads cannot share {key_heads} heads of keys evenly")
