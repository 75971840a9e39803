"""Where hdcc keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(part: str) -> Path:
    from platformdirs import user_cache_path

    given = os.environ.get("HDCC_CACHE")
    return (Path(given).expanduser() if given else user_cache_path("hdcc", appauthor=False)) / part
