"""How much main memory is free, where a container or a scheduler sets a limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CONTROLLERS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""For versions 2 and 1 of Linux's control groups: the folder, the limit, the use, and the part of
that use which is only a cache of files."""


def free_within_limits(free: int, root: Path = Path("/")) -> int:
    """The machine's `free` bytes, or fewer if a container or a scheduler limits this process."""
    return max(0, min([free, *_headrooms(root)]))


def _headrooms(root: Path) -> Iterator[int]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in CONTROLLERS:
            continue
        mount, limit, used, cached = CONTROLLERS[controller]
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # This group is hidden, or has no limit.
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                taken = int((folder / used).read_text()) - int(counts.get(cached, 0))
                yield int((folder / limit).read_text()) - taken
