"""Putting a finished result in its folder, without touching anything that hdcc did not write."""

import filecmp
import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from ...runtime.errors import HdccError
from ...runtime.files import MANIFEST, PathLike, check_folder
from .. import work_folder
from ..notes import note
from ..patching import record_files, written_files


class Workspace:
    def __init__(self, folder: PathLike, overwrite: bool) -> None:
        self.target, self._overwrite = Path(folder).resolve(), overwrite
        if os.path.ismount(self.target):
            raise HdccError(f"{folder} is a mount point: name a new folder inside it")
        self.folder = work_folder.beside(self.target)
        self.cache, self.draft = self.folder / "cache", self.folder / "draft"
        self._ready = self.folder / "ready"
        """The whole new result, or what is left to move of it."""
        self._claim = ExitStack()

    def open(self, inputs: Iterable[PathLike | None]) -> None:
        """Refuse at once whatever would stop the result from being put in place."""
        for given in inputs:
            path = Path(given or "").resolve()
            inside = path.is_relative_to(self.target) or path.is_relative_to(self.folder)
            if given and path.exists() and inside:
                raise HdccError(f"{given} is an input, inside the output: choose another -o")
        check_folder(self.target)
        self._claim.enter_context(work_folder.claimed(self.target))
        self._claim.callback(self._tidy)
        if self._ready.exists():  # a run died while it moved its result in
            self._move_in()
        self._check_target()
        shutil.rmtree(self.draft, ignore_errors=True)

    def held_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.cache.glob("*"))

    def publish(self) -> None:
        self._check_target()
        if not _occupied(self.target):
            record_files(self.draft)
            self.draft.replace(self.target)
        else:
            self._spare_users_documents()
            record_files(self.draft)
            self.draft.rename(self._ready)
            self._move_in()
        shutil.rmtree(self.cache, ignore_errors=True)

    def close(self) -> None:
        self._claim.close()

    def _tidy(self) -> None:
        """Leave nothing behind, unless it is work worth resuming."""
        shutil.rmtree(self.draft, ignore_errors=True)
        if not self.held_bytes():
            shutil.rmtree(self.cache, ignore_errors=True)

    def _check_target(self) -> None:
        if not _occupied(self.target):
            return
        if not (self.target / MANIFEST).is_file():
            raise HdccError(f"{self.target} exists and is no result of compress: choose another -o")
        if not self._overwrite:
            raise HdccError(f"{self.target} holds an earlier result: --overwrite replaces it")
        written_files(self.target)

    def _spare_users_documents(self) -> None:
        """The model needs no README or licence by its name, so the user's keep theirs."""
        own = written_files(self.target)
        for new in list(self.draft.iterdir()):
            old = self.target / new.name
            if new.is_file() and new.suffix in ("", ".md") and old.is_file() and old not in own:
                if _same(old, new):
                    new.unlink()
                else:
                    other = new.rename(new.with_stem(f"{new.stem}.hdcc"))
                    note(f"Your {old} stays as it is. The new one is {other.name}.")

    def _move_in(self) -> None:
        """The old manifest goes last and the new one comes last, so this can stop and resume."""
        if (self._ready / MANIFEST).exists():
            for old in written_files(self.target) if (self.target / MANIFEST).exists() else ():
                old.unlink()
                if old.parent != self.target:
                    with suppress(OSError):  # it holds something else
                        old.parent.rmdir()
            self.target.mkdir(exist_ok=True)
            _merge(self._ready, self.target)
        shutil.rmtree(self._ready)


def _merge(source: Path, target: Path) -> None:
    for new in sorted(source.iterdir(), key=lambda path: path.name == MANIFEST):
        place = target / new.name
        if new.is_dir() and place.is_dir():
            _merge(new, place)
            continue
        if os.path.lexists(place) and not _same(place, new):
            names = (place.with_name(f"{place.name}.kept-{n}") for n in count(1))
            kept = place.rename(next(name for name in names if not os.path.lexists(name)))
            note(f"Your {place} is now {kept.name}, since the new result needs its name.")
        new.rename(place)


def _same(old: Path, new: Path) -> bool:
    return old.is_file() and filecmp.cmp(old, new, shallow=False)


def _occupied(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))
