"""Where hdcc keeps what it can make again."""

import os
import sys
from pathlib import Path

from .mounts import read_mounts

MOUNTS = Path("/proc/self/mountinfo")
NETWORK_SYSTEMS = (
    "nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "afs", "9p", "virtiofs", "fuse.",
)  # fmt: skip


def cache_folder(part: str) -> Path:
    from platformdirs import user_cache_dir

    try:
        root = os.environ.get("HDCC_CACHE") or user_cache_dir("hdcc", appauthor=False)
        return Path(root, part).expanduser()
    except RuntimeError:
        raise FileNotFoundError("there is no home folder for a cache: set HDCC_CACHE") from None


def is_shared_between_machines(folder: Path) -> bool:
    """Only Linux is asked."""
    if sys.platform != "linux" or not MOUNTS.exists():
        return False
    device = folder.stat().st_dev
    numbers = f"{os.major(device)}:{os.minor(device)}"
    systems = (mount.system for mount in read_mounts(MOUNTS) if mount.device == numbers)
    return next(systems, "").startswith(NETWORK_SYSTEMS)
