"""Each family's settings, and the names of its tensors. A new one is a row of `FAMILIES`."""

from collections.abc import Callable
from functools import partial

from ..settings import Settings
from . import early, gemma, granite, hybrids, mixtures
from .llama import ANYWHERE, IN_ATTENTION, llama, one_window, phi3, smollm3, windows_by_kind
from .stored import Family

FAMILIES: dict[str, Callable[[Settings], Family]] = {
    "llama": partial(llama, biases=ANYWHERE),
    "mistral": partial(llama, windows=one_window),
    "ministral": partial(llama, windows=windows_by_kind),
    "mixtral": mixtures.mixtral,
    "qwen2": partial(llama, windows=windows_by_kind, biases=(True, False, False)),
    "qwen3": partial(llama, windows=windows_by_kind, biases=IN_ATTENTION, head_norms=True),
    "qwen3_moe": mixtures.qwen3_moe,
    "qwen3_5_text": hybrids.qwen3_5,
    "qwen3_5_moe_text": partial(hybrids.qwen3_5, experts=True),
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "granite": granite.dense,
    "granitemoe": granite.with_only_experts,
    "granitemoehybrid": granite.hybrid,
    "gpt_oss": mixtures.gpt_oss,
    "lfm2": hybrids.lfm2,
    "phi3": phi3,
    "smollm3": smollm3,
    "gpt2": early.gpt2,
    "gpt_neox": early.neox,
}
"""By `model_type`."""

MULTIMODAL = {kind: f"{kind}_text" for kind in ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4")}
"""Checkpoints whose text model is described under `text_config`, with that model's family."""

_VISION = dict.fromkeys(
    ("visual", "vision_tower", "multi_modal_projector", "embed_vision"), "the vision tower"
)
_OF_QWEN = _VISION | {"mtp": "the multi-token predictor"}
UNREAD = {
    "qwen3_5_text": _OF_QWEN,
    "qwen3_5_moe_text": _OF_QWEN,
    "gemma3_text": _VISION,
    "gemma4_text": _VISION | dict.fromkeys(("audio_tower", "embed_audio"), "the audio tower"),
}
"""For each family, the tensors that are no part of its text model, by how their names begin."""
