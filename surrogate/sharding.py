"""Sharing passages among the processes of one `torchrun`, through torch.distributed.

Every process runs the same command. Outside `joined` there is one process, and each function here
does the obvious thing for it, so callers have one path.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from contextvars import ContextVar
from datetime import timedelta
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any, TypeVar

from ..runtime.errors import HdccError
from ..runtime.extras import missing

Item = TypeVar("Item")

LEADER = 0
PATIENCE = timedelta(days=30)
"""The others wait while the leader trains. One that dies closes its sockets, and is noticed."""

_place = ContextVar("place", default=(LEADER, 1))


@contextmanager
def joined() -> Iterator[None]:
    """Work with the other processes of this `torchrun`. Only the leader prints its results."""
    try:
        import torch.distributed as distributed
    except ImportError:
        raise missing("sharding", "transformers") from None
    _take_own_gpus()
    with ExitStack() as stack:
        distributed.init_process_group("gloo", timeout=PATIENCE)
        stack.callback(distributed.destroy_process_group)
        stack.enter_context(_placed(distributed.get_rank(), distributed.get_world_size()))
        if not leads():
            stack.enter_context(redirect_stdout(stack.enter_context(Path(os.devnull).open("w"))))
        yield


def leads() -> bool:
    return _place.get()[0] == LEADER


def processes() -> int:
    return _place.get()[1]


def share(count: int) -> slice:
    """This process's part of `count` things. The parts are in order, and some may be empty."""
    rank, size = _place.get()
    return slice(-(-count * rank // size), -(-count * (rank + 1) // size))


def gathered(parts: Sequence[Item]) -> list[Item]:
    """The parts of every process, in order."""
    if processes() == 1:
        return list(parts)
    everyone: list[Any] = [None] * processes()
    _together("all_gather_object", everyone, parts)
    return [part for theirs in everyone for part in theirs]


def total(parts: Iterable[Item]) -> Item:
    """The sum of every process's parts. Each sends only its own sum."""
    own: list[Any] = []
    for part in parts:
        own = [reduce(add, own, part)]
    return reduce(add, gathered(own))  # type: ignore[no-any-return]


def led(work: Callable[[], Item], by: int = LEADER) -> Item:
    """One process does `work` alone, and every process gets the result."""
    rank, size = _place.get()
    if size == 1:
        return work()
    with _placed(LEADER, 1):
        result: list[Any] = [work() if rank == by else None]
    _together("broadcast_object_list", result, by)
    return result[0]  # type: ignore[no-any-return]


def disband() -> bool:
    """From here on each process is by itself. Returns whether this one was the leader."""
    leading = leads()
    gathered([])  # nobody leaves while another still needs it
    _place.set((LEADER, 1))
    return leading


def rank() -> int:
    return _place.get()[0]


@contextmanager
def _placed(rank: int, size: int) -> Iterator[None]:
    before = _place.set((rank, size))
    try:
        yield
    finally:
        _place.reset(before)


def _together(operation: str, *arguments: Any) -> None:
    import torch.distributed as distributed

    try:
        getattr(distributed, operation)(*arguments)
    except RuntimeError as error:
        raise HdccError(f"process {rank()} lost another process of this run") from error


def _take_own_gpus() -> None:
    """Deal a machine's GPUs to its processes, before CUDA starts and reads the list."""
    import torch

    place, count = (int(os.environ.get(name, 0)) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    if count and (found := torch.cuda.device_count()) >= count:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found))))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[place::count])
