"""The options shared by `fit`, `scan` and `diagnose`."""

import ctypes
import platform
import re
from pathlib import Path
from typing import Annotated

import typer

from ....runtime.errors import HdccError

CacheOption = Annotated[
    Path | None,
    typer.Option(
        "--cache",
        file_okay=False,
        metavar="DIR",
        help="Keep captured activations here, and reuse any that are already there.",
    ),
]
TrainPassagesOption = Annotated[
    int | None, typer.Option("--passages", min=1, help="The most training passages.")
]
ValidationOption = Annotated[
    int | None, typer.Option("--validation", min=1, help="The most validation passages.")
]
RanksOption = Annotated[
    list[str] | None,
    typer.Option("--rank", "--ranks", metavar="R[,R...]", help="One rank, or several to compare."),
]
FitDtypeOption = Annotated[
    str | None,
    typer.Option(
        "--dtype",
        metavar="float32|bfloat16|float16",
        help="Of the model's products. Default: bfloat16 where that is faster.",
    ),
]
SELECTION_NOTE = "Selection evidence, from validation articles: use hdcc eval for held-out figures."


def keep_freed_memory() -> None:
    """glibc hands every large array back to the kernel, and faulting the next one in costs a
    training step a sixth of its time. The setting is the whole process's, so commands make it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 26)


def listed(given: list[str] | None) -> list[str]:
    """The distinct items of an option that may be repeated, or hold commas."""
    return list(dict.fromkeys(item.strip() for text in given or () for item in text.split(",")))


def parse_ranks(given: list[str] | None) -> list[int]:
    for item in (items := listed(given)):
        if not re.fullmatch(r"[0-9]{1,9}", item):
            raise HdccError(f"--rank takes whole numbers, as in 64,128, not {item!r}")
    return [int(item) for item in items]
