"""A temporary folder that even a killed run does not leave behind for long."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX, LOCK = "hdcc-scratch-", "hdcc.lock"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private temporary folder. Any that a killed run left behind is removed first."""
    for lock in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/{LOCK}"):
        with suppress(OSError), lock.open("rb") as file:  # Its run is alive, or another user's.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=PREFIX) as name,
        Path(name, "new.lock").open("xb") as file,
    ):
        fcntl.flock(file, fcntl.LOCK_EX)
        Path(file.name).rename(Path(name, LOCK))  # No other run sees it before it is locked.
        yield Path(name)
