"""What an adapter's settings say about merging it, as peft or mlx-lm writes them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...runtime.errors import HdccError
from .checkpoint import ADAPTER_CONFIG, read_json
from .settings import Settings

NOT_NEEDED = (
    "base_model_name_or_path", "revision", "peft_version", "auto_mapping", "task_type",
    "inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size",
    "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "unsloth*",
    # The adapter's tensors, or the family, show what these say.
    "r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform",
    "layers_pattern", "modules_to_save", "bias", "lora_bias", "use_dora", "fan_in_fan_out",
    "modules_to_tie", "target_modules_to_tie",
)  # fmt: skip
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base's weights as they are."""


@dataclass(frozen=True)
class AdapterConfig:
    alpha: float
    rank_power: float
    """The scale is alpha over this power of the rank: 1, 0.5 for rsLoRA, or 0 in MLX."""
    alpha_pattern: Mapping[re.Pattern[str], float] = field(default_factory=dict)
    token_indices: Mapping[str, list[int]] = field(default_factory=dict)
    """The trainable tokens, by how their module's name ends."""
    tied: bool = False
    """Whether a replaced embedding stays tied to the head."""
    by_mlx: bool = False

    def scale(self, module: str, rank: int) -> float:
        own = (alpha for pattern, alpha in self.alpha_pattern.items() if pattern.match(module))
        return float(next(own, self.alpha) / rank**self.rank_power)

    def trainable_tokens(self, module: str) -> list[int]:
        return next((own for end, own in self.token_indices.items() if module.endswith(end)), [])


def read_adapter_config(folder: Path) -> AdapterConfig:
    """Refuses, by name, whatever hdcc cannot merge."""
    settings = Settings(read_json(folder / ADAPTER_CONFIG), f"{ADAPTER_CONFIG}'s ")
    by_mlx = "peft_type" not in settings.given and "lora_parameters" in settings.given
    return _of_mlx(settings) if by_mlx else _of_peft(settings)


def _of_mlx(settings: Settings) -> AdapterConfig:
    """The file holds every argument of the training run, and mlx-lm reads back only these."""
    if settings.take("fine_tune_type", "lora") not in ("lora", "dora"):
        raise settings.refusal("fine_tune_type", "run `mlx_lm.fuse`, and compile what that saves")
    scale = _number(settings.nested("lora_parameters"), "scale")
    return AdapterConfig(scale, rank_power=0, by_mlx=True)


def _of_peft(settings: Settings) -> AdapterConfig:
    advice = "merge the adapter with peft's `merge_and_unload`, and compile what that saves"
    if settings.need("peft_type", str) != "LORA":
        raise settings.refusal("peft_type", f"hdcc merges only LORA. Where peft can, {advice}")
    if settings.given.get("init_lora_weights") not in PLAIN_STARTS:
        raise settings.refusal("init_lora_weights", f"that changes the base's weights, so {advice}")
    settings.ignore("init_lora_weights", *NOT_NEEDED)
    config = AdapterConfig(
        _number(settings, "lora_alpha", 8),
        0.5 if settings.take("use_rslora", False) else 1,
        _alpha_pattern(settings),
        _token_indices(settings),
        settings.take("ensure_weight_tying", False),
    )
    settings.refuse_unused()
    return config


def _number(settings: Settings, key: str, default: float | None = None) -> float:
    """Unlike a size, it may be zero or below."""
    settings.ignore(key)
    value = settings.given.get(key, default)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise settings.refusal(key, "it must be a number")
    return value


def _alpha_pattern(settings: Settings) -> dict[re.Pattern[str], float]:
    alphas = Settings(settings.take("alpha_pattern", {}), f"{settings.prefix}alpha_pattern.")
    try:
        return {re.compile(rf"(.*\.)?({key})$"): _number(alphas, key) for key in alphas.given}
    except re.error as error:
        raise HdccError(f"the setting {settings.prefix}alpha_pattern is wrong: {error}") from None


def _token_indices(settings: Settings) -> dict[str, list[int]]:
    key = "trainable_token_indices"
    settings.ignore(key)
    given = settings.given.get(key) or {}
    by_module = given if isinstance(given, dict) else {"": given}
    for indices in by_module.values():
        if not isinstance(indices, list) or any(type(n) is not int or n < 0 for n in indices):
            raise settings.refusal(key, "it must list the ids of tokens")
    return by_module
