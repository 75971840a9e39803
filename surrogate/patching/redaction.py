"""Taking credentials and this machine's paths out of the files of a saved model."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..hosts.checkpoints import matches

SETTINGS = ("*config*.json", "*args*.json", "special_tokens_map.json")
PLACES = ("_name_or_path", "name_or_path", "tokenizer_file", "vocab_file", "merges_file")
"""The settings in which the hosts note where a model was loaded from."""
CREDENTIAL_SETTING = re.compile(
    r"token|.*(auth|access|api|bearer|github|hf|hub|huggingface|private|secret|wandb)[-_]?(token|key)"
    r"|.*(password|secret)|authorization",
    re.IGNORECASE,
)
CREDENTIAL = re.compile(
    rb"\b(?:hf_|api_org_|gh[pousr]_|github_pat_|sk-(?:[a-z0-9]+-)*)[A-Za-z0-9_]{30,}[\w-]*"
)
"""The keys of Hugging Face, GitHub, OpenAI and Anthropic, wherever they stand."""
WORD = re.compile(r".{0,7}|[A-Za-z]{0,20}|[0-9]{0,20}")
"""Such a value may be ordinary text elsewhere, so it is replaced only where it is a whole token."""
LARGEST_TEXT = 1 << 26


def redact(files: Sequence[Path]) -> None:
    """transformers makes a special token of any setting that ends in `_token`, so a credential's
    value is also replaced wherever else it appears. The tokenizer keeps all of its ids.
    """
    secrets: dict[bytes, bytes] = {}

    def replacement(secret: bytes, around: bytes = b"%s") -> bytes:
        return secrets.setdefault(around % secret, around % (b"<redacted-%d>" % len(secrets)))

    def public(settings: dict[str, Any]) -> dict[str, Any]:
        for key, value in list(settings.items()):
            if isinstance(value, str) and (key in PLACES or CREDENTIAL_SETTING.fullmatch(key)):
                del settings[key]
                if key not in PLACES:
                    around = b'"content": "%s"' if WORD.fullmatch(value) else b"%s"
                    replacement(value.encode(), around)
        return settings

    for path in (path for path in files if matches(path.name, SETTINGS)):
        data = path.read_bytes()
        with suppress(ValueError):  # A companion file need not be valid JSON.
            if (kept := json.loads(data, object_hook=public)) != json.loads(data):
                path.write_text(json.dumps(kept, indent=2))
    for path in (path for path in files if path.stat().st_size <= LARGEST_TEXT):
        if b"\0" in (data := path.read_bytes()):  # It is not text.
            continue
        text = CREDENTIAL.sub(lambda found: replacement(found[0]), data)
        for secret, name in secrets.items():
            text = text.replace(secret, name)
        if text != data:
            path.write_bytes(text)
