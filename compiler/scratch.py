"""A temporary folder that even a killed run does not leave behind for long."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..runtime.open_files import locked

PREFIX, LOCK = "hdcc-scratch-", "hdcc.lock"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private temporary folder. Any that a killed run left behind is removed first."""
    for lock in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/{LOCK}"):
        with suppress(OSError), locked(lock):  # Its run is alive, or another user's.
            shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=PREFIX) as name,
        locked(new := Path(name, "new.lock"), create=True),
    ):
        new.rename(Path(name, LOCK))  # No other run sees it before it is locked.
        yield Path(name)
