"""`OUTPUT.partial`: where a run keeps its work, and the lock that keeps a second run out."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..compiler.scratch import LOCK
from ..runtime.errors import HdccError
from ..runtime.open_files import locked
from .notes import note

SUFFIX = ".partial"
IGNORE_ALL = "# Unfinished work of hdcc. It holds the text that was given: do not publish it.\n*\n"


def beside(output: Path) -> Path:
    return output.with_name(output.name + SUFFIX)


@contextmanager
def claimed(output: Path) -> Iterator[Path]:
    """The folder, which only its owner can read and git ignores. It goes if it ends up empty."""
    folder = beside(output)
    if folder.exists() and not folder.is_dir():
        raise HdccError(f"the work would go in {folder}, which is a file: choose another -o")
    if folder.exists() and any(folder.iterdir()) and not (folder / LOCK).exists():
        raise HdccError(f"the work would go in {folder}, which holds something else")
    ignore = folder / ".gitignore"
    with _lock(folder, output) as lock:
        try:
            if not ignore.exists():
                ignore.write_text(IGNORE_ALL)
            yield folder
        finally:
            if set(folder.iterdir()) <= {folder / LOCK, ignore}:
                ignore.unlink(missing_ok=True)
                (folder / LOCK).unlink()
                lock.close()  # On Windows, the file goes only then.
                with suppress(OSError):  # the next run is already in it
                    folder.rmdir()
            else:
                note(
                    f"Unfinished work stays in {folder}. Run the same command again to resume, or "
                    "delete it. Do not publish it: any text that you gave can be read from it."
                )


@contextmanager
def emptied(folder: Path) -> Iterator[Path]:
    """Removes the folder before the block, since a killed run may have left it, and after."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _lock(folder: Path, output: Path) -> BinaryIO:
    while True:  # a run that is just ending may remove the folder, or the file that was locked
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            file = locked(folder / LOCK, create=True)
        except FileNotFoundError:
            if folder.exists():
                raise
            continue
        except BlockingIOError:
            raise HdccError(f"another run is writing {output}") from None
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), (folder / LOCK).stat()):
                return file
        file.close()
