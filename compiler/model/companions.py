"""What a model's file takes from a checkpoint besides the weights and the tokenizer's tables:
templates, stop tokens, the author's sampling settings and a licence."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...runtime.errors import HdccError
from ...runtime.format.tokens import PackedTokens
from ...runtime.text.template import render
from .checkpoint import CONFIG, Checkpoint, read_json
from .settings import Settings, asking_transformers
from .token_bytes import token_bytes
from .tokenizer import Tokenization, read_tokenizer

GENERATION_CONFIG = "generation_config.json"
SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
NO_CHOICE_OF_TOKEN = (
    "_*", "transformers_version", "*_token_id", "max_*", "*cache*", "output_*", "return_dict*",
)  # fmt: skip
"""Generation settings that are not worth naming where they are left out."""
REPLY, NEXT_MESSAGE = "hdcc reply", "hdcc next message"


class Companions(NamedTuple):
    record: dict[str, Any]
    tokens: PackedTokens
    """Empty if there is no tokenizer."""
    passed_over: list[str]
    """The generation settings that the file does not keep."""


def read_companions(checkpoint: Checkpoint, vocabulary: int) -> Companions:
    config, text = read_json(checkpoint.folder / CONFIG), read_tokenizer(checkpoint)
    generation = _generation_settings(checkpoint, config)
    sampling, passed_over = _sampling(generation)
    stops = [n for own in (generation, config, config.get("text_config")) for n in _end_tokens(own)]
    record: dict[str, Any] = {"special_tokens": {}, "chat_template": None, "sampling": sampling}
    tokens = PackedTokens()
    if text:
        tokens = PackedTokens.of(text.tokenizer.to_str(), token_bytes(text.tokenizer, vocabulary))
        ends = filter(None, (text.special_tokens.get("eos_token"), _end_of_turn(text)))
        stops += [n for n in map(text.tokenizer.token_to_id, ends) if n is not None]
        record["special_tokens"] = text.special_tokens
        record["chat_template"] = text.templates.get("default")
        if "tool_use" in text.templates:
            record["tool_template"] = text.templates["tool_use"]
        if text.split_special_tokens:
            record["split_special_tokens"] = True
    record["stop_tokens"] = sorted({n for n in stops if 0 <= n < vocabulary})
    licences = (_licence(folder) for folder in (checkpoint.folder, checkpoint.adapter) if folder)
    record["licence"] = ", ".join(dict.fromkeys(filter(None, licences))) or None
    return Companions(record, tokens, passed_over)


def _generation_settings(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, Any]:
    """Those that the author set. An old checkpoint has them in its config.json."""
    folders = filter(None, (checkpoint.adapter, checkpoint.folder))
    path = next(filter(Path.is_file, (folder / GENERATION_CONFIG for folder in folders)), None)
    with asking_transformers(f"read {path or checkpoint.folder / CONFIG}") as transformers:
        if path:
            generation = transformers.GenerationConfig.from_dict(read_json(path))
        else:
            generation = transformers.GenerationConfig.from_model_config(dict(config))
        return {key: value for key, value in generation.to_dict().items() if value is not None}


def _sampling(given: dict[str, Any]) -> tuple[dict[str, float], list[str]]:
    """What transformers' `generate` would do, and the settings that hdcc has no match for."""
    with asking_transformers("give its defaults for generation") as transformers:
        defaults = transformers.GenerationConfig._get_default_generation_params()
    # A zero switches a setting off, and so does the -1 that vLLM's users give top_k.
    given = {key: value for key, value in (defaults | given).items() if value not in (0, -1)}
    settings, sampling = Settings(given, "generation_config."), {}
    if settings.take("do_sample", False) and "temperature" in given:
        sampling["temperature"] = float(settings.need("temperature", float))
        if top_k := int(settings.take("top_k", 0.0)):
            sampling["top_k"] = top_k
        if (top_p := settings.take("top_p", 1.0)) < 1:
            sampling["top_p"] = float(top_p)
        if min_p := settings.take("min_p", 0.0):
            if min_p > 1:
                raise settings.refusal("min_p", "it must be at most 1")
            sampling["min_p"] = float(min_p)
    if (penalty := settings.take("repetition_penalty", 1.0)) != 1:
        sampling["repetition_penalty"] = float(penalty)
    settings.ignore(*SAMPLING, *NO_CHOICE_OF_TOKEN)
    left = [key for key in settings.unused() if given[key] != defaults.get(key)]
    return sampling, sorted(settings.prefix + key for key in left)


def _end_tokens(settings: Any) -> list[int]:
    given = settings.get("eos_token_id") if isinstance(settings, dict) else None
    listed = [n for n in (given if isinstance(given, list) else [given]) if n is not None]
    if not all(isinstance(n, int | float) and n % 1 == 0 for n in listed):
        raise HdccError(f"the setting eos_token_id is {given!r:.100}: it must be the ids of tokens")
    return [int(n) for n in listed]


def _end_of_turn(text: Tokenization) -> str | None:
    """The token that the template writes after an assistant's message, if it writes one."""
    if "default" not in text.templates:
        return None
    roles = {"Hello": "user", REPLY: "assistant", NEXT_MESSAGE: "user"}
    chat = [{"role": role, "content": content} for content, role in roles.items()]
    added = text.tokenizer.get_added_tokens_decoder()
    for messages in chat[:2], chat:  # Some templates end a turn only by beginning the next.
        with suppress(HdccError):  # A template that fails says why when it is used.
            [whole] = render(text.templates["default"], [messages], text.special_tokens, False)
            after = whole.partition(REPLY)[2].partition(NEXT_MESSAGE)[0]
            ids = text.tokenizer.encode(after, add_special_tokens=False).ids
            # An unknown character comes out as a token too, but the text does not spell that one.
            found = (added[n] for n in ids if n in added)
            markers = [token for token in found if token.content.strip() and token.content in after]
            if markers:
                return str(next((t for t in markers if t.special), markers[0]).content)
    return None


def _licence(folder: Path) -> str | None:
    """The name in the model card. A folder that hdcc saved keeps that card under another name."""
    import yaml
    from huggingface_hub import metadata_load

    for card in sorted(folder.glob("README*.md")):
        with suppress(ValueError, OSError, yaml.YAMLError):
            about = metadata_load(card) or {}
            if name := about.get("license_name") or about.get("license"):
                return ", ".join(map(str, name)) if isinstance(name, list) else str(name)
    return None
