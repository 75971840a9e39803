"""Bringing a checkpoint's companion files into a saved model, with no path of this machine."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...runtime.files import MANIFEST, PathLike
from ..hosts.checkpoints import CARRIED, companions
from .readme import ORIGINAL_README, README

ORIGINAL_CONFIG = "config.original.json"
TOKENIZER_SETTINGS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
"""These would overrule a tokenizer that has been saved afresh."""
SETTINGS = ("config.json", ORIGINAL_CONFIG, "generation_config.json", "tokenizer_config.json")
PLACES = ("_name_or_path", "name_or_path", "tokenizer_file", "vocab_file", "merges_file")
"""The settings in which the hosts note where a model was loaded from."""


def carry_companions(checkpoint: Path, folder: Path, leave_out: Iterable[PathLike | None]) -> None:
    """Copy whatever the host has not written anew."""
    stale = list(TOKENIZER_SETTINGS) if (folder / "tokenizer_config.json").exists() else []
    renamed = {README: ORIGINAL_README}
    if (checkpoint / MANIFEST).exists():
        stale.append(README)
    elif (folder / CARRIED).exists():
        renamed["config.json"] = ORIGINAL_CONFIG  # It describes the carried tensors.
    for path in list(companions(checkpoint, leave_out)):
        name = path.relative_to(checkpoint).as_posix()
        target = folder / renamed.get(name, name)
        if name not in stale and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def forget_places(files: Iterable[Path]) -> None:
    """Take the paths that the hosts record out of those files that hold settings."""

    def without_places(settings: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in settings.items() if not (k in PLACES and isinstance(v, str))}

    for path in files:
        if path.name in SETTINGS:
            data = path.read_bytes()
            if (kept := json.loads(data, object_hook=without_places)) != json.loads(data):
                path.write_text(json.dumps(kept, indent=2))
