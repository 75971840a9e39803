"""The README of a saved model: what it is, and how to open it."""

import json
import re
from pathlib import Path

from ...compiler.names import is_local, short_name
from ..hosts.checkpoints import CARRIED
from .manifest import Manifest

README, ORIGINAL_README = "README.md", "README.original.md"


def write_readme(folder: Path, manifest: Manifest) -> None:
    name = re.sub(r"[^-./ \w]", "_", manifest.model or "")
    original = f"`{short_name(name) if is_local(name) else name}`" if name else "a language model"
    windows = ", ".join(f"{mesh.first}-{mesh.last}" for mesh in manifest.meshes)
    trust = ", trust_remote_code=True" if manifest.own_code else ""
    notes = {
        "It runs the Python files in this folder, so read them first.": manifest.own_code,
        f"`{ORIGINAL_README}` is the original model's own page. Its scores are not this model's.": (
            folder / ORIGINAL_README
        ).exists(),
        f"`{CARRIED}` holds the original's tensors that {manifest.host} does not load.": (
            folder / CARRIED
        ).exists(),
    }
    text = f"""\
---
{_card(folder, manifest)}
---

# A smaller model, made with hdcc

This is {original} with blocks {windows} replaced by small fitted functions, called meshes.
It does not give the original's outputs, and the original's licence still applies.

It opens only through hdcc, installed with its `{manifest.host}` extra. In this folder:

```sh
hdcc generate . "The tide"{" --trust-remote-code" if manifest.own_code else ""}
```

```python
from hdcc.surrogate import load_model
from hdcc.surrogate.patching import load_tokenizer

model, tokenizer = load_model("."{trust}), load_tokenizer("."{trust})
```
"""
    text += "".join(f"\n{note}\n" for note, applies in notes.items() if applies)
    (folder / README).write_text(text, encoding="utf-8")


def _card(folder: Path, manifest: Manifest) -> str:
    """The fields that the Hugging Face Hub reads, with the licence as the original states it."""
    lines = ["library_name: hdcc"]
    if manifest.model and not is_local(manifest.model):
        lines.append(f"base_model: {json.dumps(manifest.model)}")
    if (original := folder / ORIGINAL_README).exists():
        text = original.read_text(encoding="utf-8-sig", errors="replace")
        header = text.partition("\n---")[0] if text.startswith("---") else ""
        lines += re.findall(r"^license\w*:.*(?:\n[- ] .*)*", header, re.MULTILINE)
    return "\n".join(lines)
