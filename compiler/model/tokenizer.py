"""A checkpoint's tokenizer and chat templates, as transformers' AutoTokenizer builds them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ...runtime.errors import HdccError
from ..names import public_name
from ..scratch import scratch_folder
from .checkpoint import CONFIG, TEMPLATES, TOKENIZER_FILES, VOCABULARIES, Checkpoint, read_json
from .settings import asking_transformers, matches

STANDARD_TOKENS = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
MARKER = re.compile(r"[<\[].*[>\]]")
"""A special token has brackets, as `<image>` and `[INST]` do, and a credential has none."""


@dataclass(frozen=True)
class Tokenization:
    tokenizer: Tokenizer
    special_tokens: dict[str, str]
    templates: dict[str, str]
    """By their names, such as `default` and `tool_use`."""
    split_special_tokens: bool


def read_tokenizer(checkpoint: Checkpoint) -> Tokenization | None:
    """None if the checkpoint has no vocabulary. No code that comes with it is run."""
    files, folder = _files(checkpoint), checkpoint.text_folder
    if not any(matches(name, *VOCABULARIES) for name in files):
        return None
    theirs = _auto_tokenizer(checkpoint, files)
    if not isinstance(backend := getattr(theirs, "backend_tokenizer", None), Tokenizer):
        raise HdccError(
            f"the tokenizer in {folder} is a {type(theirs).__name__}, which has no form for the "
            "tokenizers library: put a tokenizer.json there"
        )
    backend.no_truncation()
    backend.no_padding()
    described = json.loads(backend.to_str())
    added = {token["content"] for token in described["added_tokens"]}
    if added.issuperset(backend.get_vocab()):  # transformers makes do with files that it lacks.
        raise HdccError(
            f"transformers finds no vocabulary for a {type(theirs).__name__} in {folder}: "
            "put a tokenizer.json there"
        )

    templates, special = _templates(theirs.chat_template, folder), dict(theirs.special_tokens_map)
    secrets = _credentials(special, backend, templates)
    for token in described["added_tokens"]:
        if token["content"] in secrets:
            token["content"] = f"<|unused {token['id']}|>"  # Later tokens keep their ids.
    return Tokenization(
        Tokenizer.from_str(json.dumps(described)),
        {name: token for name, token in special.items() if token not in secrets},
        templates,
        bool(theirs.split_special_tokens),
    )


def _files(checkpoint: Checkpoint) -> dict[str, Path]:
    """An adapter with no vocabulary of its own may still have a template, or added tokens."""

    def within(folder: Path) -> dict[str, Path]:
        paths = (path for name in TOKENIZER_FILES for path in folder.glob(name) if path.is_file())
        return {path.relative_to(folder).as_posix(): path for path in paths}

    files = within(checkpoint.text_folder)
    if adapter := checkpoint.adapter:
        if read_json(adapter / "tokenizer_config.json").get("chat_template"):
            files = {name: path for name, path in files.items() if not matches(name, *TEMPLATES)}
        files |= within(adapter)
    return files | {CONFIG: checkpoint.folder / CONFIG}


def _auto_tokenizer(checkpoint: Checkpoint, files: dict[str, Path]) -> Any:
    """transformers is shown a folder of copies of these files alone."""
    settings = read_json(files[CONFIG])
    with scratch_folder() as shown:
        for name, path in files.items():
            _show(path, shown / name)
        try:
            with asking_transformers(f"build the tokenizer in {checkpoint.text_folder}") as library:
                # These settings, and a name on the Hub, are what chooses the tokenizer's class.
                chosen = {key: settings.get(key) for key in ("tokenizer_class", "model_name")}
                config = library.AutoConfig.for_model(settings["model_type"], **chosen)
                config.name_or_path = public_name(checkpoint.name)
                return library.AutoTokenizer.from_pretrained(
                    shown, config=config, trust_remote_code=False, mistral_format=False
                )
        except HdccError as error:
            for path in files.values():  # The library's message does not say which file is wrong.
                if path.suffix == ".json":
                    read_json(path)
            raise HdccError(str(error).replace(str(shown), str(checkpoint.text_folder))) from None


def _show(path: Path, copy: Path) -> None:
    """Text is copied without any byte order mark, which transformers cannot read."""
    data = path.read_bytes()
    if path.suffix in (".json", ".jinja", ".txt"):
        try:
            data = data.decode().removeprefix("\ufeff").encode()
        except UnicodeDecodeError as error:
            where = f"{path} is not UTF-8 at byte {error.start}"
            raise HdccError(f"{where}: save it as UTF-8") from None
    copy.parent.mkdir(exist_ok=True)
    copy.write_bytes(data)


def _templates(given: Any, folder: Path) -> dict[str, str]:
    templates = given if isinstance(given, dict) else {"default": given} if given else {}
    if not all(isinstance(template, str) for template in templates.values()):
        raise HdccError(f"the chat_template in {folder / 'tokenizer_config.json'} is not a string")
    return templates


def _credentials(
    special: dict[str, str], tokenizer: Tokenizer, templates: dict[str, str]
) -> set[str]:
    """transformers makes a special token of any setting named `*_token`, `use_auth_token` too."""
    standard = {special.get(name) for name in STANDARD_TOKENS}
    return {
        token
        for token in special.values()
        if token not in standard
        and not MARKER.search(token)
        and tokenizer.model.token_to_id(token) is None
        and not any(token in template for template in templates.values())
    }
