"""Progress of long work, on standard error."""

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track as track_live

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 15


def track(items: Collection[Item], description: str) -> Iterator[Item]:
    """Yield `items`, with a bar on a terminal and an occasional line in a log."""
    if sys.stderr.isatty():
        yield from track_live(items, description, console=Console(stderr=True), transient=True)
        return
    reported = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - reported > SECONDS_BETWEEN_LINES:
            print(f"{description}: {done} of {len(items)}", file=sys.stderr)
            reported = time.monotonic()
        yield item
