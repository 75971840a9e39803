"""Bringing a checkpoint's companion files into a saved model."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from ...runtime.files import MANIFEST, PathLike
from ..hosts.checkpoints import CARRIED, companions
from .readme import ORIGINAL_README, README

ORIGINAL_CONFIG = "config.original.json"
TOKENIZER_SETTINGS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
"""These would overrule a tokenizer that has been saved afresh."""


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
