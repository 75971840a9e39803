"""What a model's file takes from a checkpoint besides the weights: text, stop tokens, a licence."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ...runtime.errors import HdccError
from ...runtime.format.tokens import PackedTokens
from .checkpoint import read_json
from .token_bytes import token_bytes

OLDER_TOKENIZERS = ("tokenizer.model", "vocab.json", "merges.txt")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_companions(folder: Path, vocabulary: int) -> tuple[dict[str, Any], PackedTokens]:
    """Entries for the record, and the packed tokens, which are empty if there is no tokenizer."""
    settings = read_json(folder / "special_tokens_map.json")
    settings |= {k: v for k, v in read_json(folder / "tokenizer_config.json").items() if v}
    extra = settings.get("extra_special_tokens")
    special = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in (settings | (extra if isinstance(extra, dict) else {})).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    tokenizer, template = _tokenizer(folder, settings, special), _template(folder, settings)

    stops: set[Any] = set()
    config = read_json(folder / "config.json")
    for source in read_json(folder / "generation_config.json"), config, config.get("text_config"):
        given = (source or {}).get("eos_token_id")
        stops.update(given if isinstance(given, list) else [given])
    if tokenizer and "eos_token" in special:
        stops.add(tokenizer.token_to_id(special["eos_token"]))
    record = {
        "licence": _licence(folder),
        "stop_tokens": sorted(n for n in stops if isinstance(n, int) and 0 <= n < vocabulary),
        "special_tokens": special,
        "chat_template": template,
    }
    if tokenizer is None:
        return record, PackedTokens()
    return record, PackedTokens.of(tokenizer.to_str(), token_bytes(tokenizer, vocabulary))


def _tokenizer(folder: Path, settings: dict[str, Any], special: dict[str, str]) -> Tokenizer | None:
    """With the tokens that transformers adds from the settings, and with no limit on a text."""
    if not (path := folder / "tokenizer.json").is_file():
        if older := [name for name in OLDER_TOKENIZERS if (folder / name).exists()]:
            raise HdccError(
                f"{folder} has {older[0]} but no tokenizer.json: "
                "load its tokenizer with transformers, and save it there again"
            )
        return None
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise HdccError(f"{path} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    added = [
        AddedToken(token["content"], **{flag: token[flag] for flag in TOKEN_FLAGS if flag in token})
        for _, token in listed
    ]
    tokenizer.add_tokens(added)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in special.values() if token not in known])
    return tokenizer


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8-sig")
    given = settings.get("chat_template")
    if isinstance(given, list):
        return next((named["template"] for named in given if named["name"] == "default"), None)
    return given


def _licence(folder: Path) -> str | None:
    """The name in the model card. A folder that hdcc saved keeps that card under another name."""
    import yaml
    from huggingface_hub import metadata_load

    for card in sorted(folder.glob("README*.md")):
        with suppress(ValueError, yaml.YAMLError):
            about = metadata_load(card) or {}
            if name := about.get("license_name") or about.get("license"):
                return ", ".join(map(str, name)) if isinstance(name, list) else str(name)
    return None
