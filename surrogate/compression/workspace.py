"""`DIR.partial`: all of a run's work, out of which the finished folder moves in one step."""

import fcntl
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from ...runtime.errors import HdccError
from ...runtime.files import MANIFEST, PathLike

LOCK = "hdcc-compress.lock"
REPORT = "report.json"


class Workspace:
    def __init__(self, folder: PathLike, overwrite: bool) -> None:
        self.target, self._overwrite = Path(folder).resolve(), overwrite
        if os.path.ismount(self.target):
            raise HdccError(f"{folder} is a mount point: name a new folder inside it")
        self.folder = self.target.with_name(f"{self.target.name}.partial")
        self.cache, self.draft = self.folder / "cache", self.folder / "draft"
        self._previous = self.folder / "previous"
        self._lock: BinaryIO | None = None

    def open(self, inputs: Iterable[PathLike | None]) -> None:
        """Refuse at once whatever would stop the result from being put in place."""
        for given in inputs:
            path = Path(given or "").resolve()
            inside = path.is_relative_to(self.target) or path.is_relative_to(self.folder)
            if given and path.exists() and inside:
                raise HdccError(f"{given} is an input, inside the output: choose another -o")
        self._check_target()
        if _occupied(self.folder) and not (self.folder / LOCK).exists():
            raise HdccError(f"the work would go in {self.folder}, which holds something else")
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = (self.folder / LOCK).open("wb")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise HdccError(f"another run is writing {self.target}") from None
        self._lock = lock
        if self._previous.exists() and not self.target.exists():
            self._previous.rename(self.target)  # a run died between the two steps of `publish`
            self._check_target()
        for stale in (self.draft, self._previous):
            shutil.rmtree(stale, ignore_errors=True)

    def held_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.cache.glob("*"))

    def publish(self) -> None:
        self._check_target()
        if _occupied(self.target):
            self.target.rename(self._previous)
        try:
            self.draft.replace(self.target)
        except BaseException:
            if self._previous.exists() and not self.target.exists():
                self._previous.rename(self.target)
            raise
        shutil.rmtree(self.folder, ignore_errors=True)

    def close(self) -> None:
        """Leave nothing behind, unless it is work worth resuming."""
        if self._lock:
            if not self._previous.exists() and not self.held_bytes():
                shutil.rmtree(self.folder, ignore_errors=True)
            self._lock.close()

    def _check_target(self) -> None:
        if not _occupied(self.target):
            return
        if not all((self.target / name).is_file() for name in (MANIFEST, REPORT)):
            raise HdccError(f"{self.target} exists and is no result of compress: choose another -o")
        if not self._overwrite:
            raise HdccError(f"{self.target} holds an earlier result: --overwrite replaces it")


def _occupied(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))
