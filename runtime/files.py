"""Writing a file so that readers see the old one or the whole new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import HdccError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only if the block ends without an error."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise HdccError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise HdccError(f"cannot write {path}: it is not a regular file")
    draft = target.with_name(f".{target.name}.{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def refuse_to_overwrite(output: PathLike, *sources: PathLike | None) -> None:
    for source in sources:
        if source is not None and Path(output).exists() and Path(output).samefile(source):
            raise HdccError(f"the output {output} is also an input: choose another name")
