"""Settings that transformers 5 saves under new names, given the names that mlx-lm reads."""

from typing import Any

RENAMED = {
    "n_positions": "n_ctx",
    "num_local_experts": "num_experts",
    "_sliding_window_pattern": "sliding_window_pattern",
}
TEXT_MODELS = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}


def translated(config: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm takes its default for a setting that it does not find, and says nothing."""
    found = {new: config[old] for old, new in RENAMED.items() if old in config} | config
    if isinstance(text := config.get("text_config"), dict):
        found["text_config"] = translated(text) | {k: text[k] for k in text if k == "model_type"}
    if (kind := config.get("model_type")) in TEXT_MODELS:
        found["model_type"] = TEXT_MODELS[kind]
    if "full_attention" in (kinds := config.get("layer_types") or ()):
        period = kinds.index("full_attention") + 1
        if "linear_attention" in kinds and "full_attention_interval" not in config:
            found["full_attention_interval"] = period
        if "sliding_attention" in kinds and "sliding_window_pattern" not in config:
            found["sliding_window_pattern"] = period
        if kind == "exaone4" and isinstance(config.get("sliding_window_pattern"), int):
            found["sliding_window_pattern"] = "".join("LG"[k == "full_attention"] for k in kinds)
    if rope := config.get("rope_parameters"):
        found = {"rope_scaling": None} | found | _rope(rope)
    return found


def _rope(parameters: dict[str, Any]) -> dict[str, Any]:
    rope = dict(parameters.get("full_attention") or parameters)
    found: dict[str, Any] = {}
    if local := (parameters.get("sliding_attention") or {}).get("rope_theta"):
        found |= {"rope_local_base_freq": local, "rope_local_theta": local}
    if base := rope.pop("rope_theta", None):
        found |= {"rope_theta": base, "rotary_emb_base": base}
    if share := rope.pop("partial_rotary_factor", None):
        found |= {"partial_rotary_factor": share, "rotary_pct": share}
    if (kind := rope.get("rope_type") or rope.get("type", "default")) != "default":
        found["rope_scaling"] = rope | {"type": kind, "rope_type": kind}
    return found
