"""A model as a command takes it: by its path, or by its name on the Hub."""

import subprocess
import sys
from pathlib import Path

import typer

from ....runtime import HdccError
from ....runtime.extras import require
from ....runtime.model_cache import located
from ..terminal import warn

ON_THE_HUB = "or the name of a model on the Hub, which is compiled if it must be"
STANDARD_ERROR = 2


def model_path(model: str) -> Path:
    return located(model, _compile_into)


def chosen_draft(draft: str | None, no_draft: bool) -> Path | bool:
    """What `load` takes as its `draft`."""
    if draft and no_draft:
        raise HdccError("give --draft or --no-draft, and not both")
    return model_path(draft) if draft else not no_draft


def _compile_into(repository: str, revision: str, path: Path) -> None:
    """In a process of its own, so that a chat or a server keeps none of the compiler's memory."""
    require(f"{repository} is a checkpoint, and compiling it", "compile", "numba")
    warn(f"compiling {repository}, which is done only once. `hdcc cache` lists the result")
    hdcc = sys.executable, "-P", "-m", "hdcc.tools"
    command = *hdcc, "compile", repository, "--revision", revision, "--output", str(path)
    status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=STANDARD_ERROR).returncode
    if status < 0:
        raise HdccError(f"signal {-status} ended the compiler, which may have run out of memory")
    if status:
        raise typer.Exit(status)  # It has said why.
