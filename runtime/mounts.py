"""The file systems that a process has mounted, as Linux lists them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    device: str
    """Its major and minor numbers, as in `8:1`."""
    root: str
    """The folder of the file system that shows at `place`."""
    place: str
    system: str


def read_mounts(mountinfo: Path) -> Iterator[Mount]:
    for line in mountinfo.read_text(errors="replace").splitlines():
        mount, _, system = line.partition(" - ")
        device, root, place = mount.split()[2:5]
        yield Mount(device, root, place, system.partition(" ")[0])
