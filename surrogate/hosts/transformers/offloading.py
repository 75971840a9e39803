"""Where transformers puts a model's weights: on GPUs, then in memory, and the rest on disk."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from accelerate.utils import convert_file_size_to_int, get_max_memory

from ....compiler.scratch import scratch_folder
from ....runtime.errors import HdccError
from ..memory import free_within_limits

LIMIT = "HDCC_MAX_MEMORY"
USABLE_SHARE = 0.6
"""Weights may take this share of each device's free memory. Training and solving need the rest."""


def placed(load: Callable[..., Any], size: int | None = None) -> Any:
    """The model from `load`, which takes the options of `from_pretrained`, within the budget.

    With no GPU of its own, a model whose `size` in bytes fits is loaded plainly.
    """
    room = budget()
    if size is not None and not torch.cuda.is_available() and size <= room.get(_main(room), 0):
        return load()
    with ExitStack() as stack:
        spill = stack.enter_context(scratch_folder())  # For weights that change while loading.
        model = load(device_map="auto", max_memory=room, offload_folder=str(spill))
        weakref.finalize(model, stack.pop_all().close)
    return model


def budget() -> dict[Any, int]:
    """The bytes that weights may take on each device."""
    free = get_max_memory()
    main = _main(free)
    if main in free:
        free[main] = free_within_limits(free[main])
    room = {device: int(USABLE_SHARE * size) for device, size in free.items()}
    if limit := os.environ.get(LIMIT):
        try:
            room[main] = convert_file_size_to_int(limit)
        except ValueError:
            raise HdccError(f"{LIMIT} is a size such as 8GB or 500MB, not {limit!r}") from None
    return room


def _main(devices: dict[Any, int]) -> str:
    """On a Mac, the GPU's memory is the main memory."""
    return "mps" if "mps" in devices else "cpu"
