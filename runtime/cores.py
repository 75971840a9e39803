"""How many cores this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from .mounts import read_mounts

PROCESS = Path("/proc/self")


def available_cores() -> int:
    """Those that the process is allowed on, within the CPU quota of every cgroup around it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    shares = [cores or 1]
    with suppress(OSError):  # Only Linux has cgroups.
        shares += filter(None, map(_quota, _cgroup_folders()))
    return min(shares)


def _cgroup_folders() -> Iterator[Path]:
    """The folders of the process's cgroups and of their ancestors, in versions 1 and 2."""
    groups = {}
    for line in (PROCESS / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for _, root, place, system in read_mounts(PROCESS / "mountinfo"):
        if own := groups.get(system):
            # A container may mount only its own cgroup.
            inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(place, level) for level in (inner, *inner.parents))


def _quota(folder: Path) -> int | None:
    """In cores, rounded up. With no limit, version 2 says "max" and version 1 says -1."""
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None
