"""What a model is called in all that hdcc writes: never by its place on this machine."""

import os
import re
from contextlib import suppress
from pathlib import Path

LOCAL = "./"
"""Starts the recorded name of a model that came from a folder."""
CREDENTIALS = re.compile(r"(?<=://).*@|^[^/]*:[^/]*@|\?.*=.*")
"""The parts of a URL that may hold a credential: its user and password, and its query."""


def public_name(source: str) -> str:
    """A Hub name, even for its folder in the Hub's cache. Any other folder is `./its-name`."""
    if not os.path.exists(source):  # noqa: PTH110  (it never raises)
        source = CREDENTIALS.sub("", source)
    path = Path(os.path.abspath(source))  # noqa: PTH100  (a link keeps the name that it was given)
    if not (source.startswith((".", "~", "/")) or source.count("/") > 1 or path.is_dir()):
        return source
    cached = [part for part in path.parts if part.startswith("models--")]
    return "/".join(cached[-1].split("--")[1:]) if cached else LOCAL + path.name


def is_local(name: str) -> bool:
    return public_name(name).startswith(LOCAL)


def short_name(name: str) -> str:
    """`gpt2` for `openai-community/gpt2`, for `./gpt2/` and for its folder in the Hub's cache."""
    return public_name(name).rpartition("/")[2]


def cached_folder(name: str) -> Path | None:
    """The folder in the Hub's cache of a model that was loaded by its name."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not the name of a repository
        found = None if Path(name).exists() else try_to_load_from_cache(name, "config.json")
        if isinstance(found, str):
            return Path(found).parent
    return None
