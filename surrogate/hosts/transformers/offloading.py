"""Where transformers puts a model's weights: on GPUs, then in memory, and the rest on disk."""

import os
from typing import Any

import torch
from accelerate.utils import convert_file_size_to_int, get_max_memory

from ....runtime.errors import HdccError

LIMIT = "HDCC_MAX_MEMORY"
USABLE_SHARE = 0.6
"""Of each device's free memory, for weights. Training and solving need the rest."""


def placement(small: bool, spill: str) -> dict[str, Any]:
    """Options for `from_pretrained`. `spill` takes weights that cannot be read from their files."""
    limit = os.environ.get(LIMIT)
    if small and not limit and not torch.cuda.is_available():
        return {}
    room = {device: int(USABLE_SHARE * free) for device, free in get_max_memory().items()}
    try:
        room |= {"cpu": convert_file_size_to_int(limit)} if limit else {}
    except ValueError:
        raise HdccError(f"{LIMIT} is a size such as 8GB or 500MB, not {limit!r}") from None
    return {"device_map": "auto", "max_memory": room, "offload_folder": spill}
