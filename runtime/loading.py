"""Opening an artifact, whichever kind it is."""

import math
import os
from pathlib import Path
from typing import Any

from .errors import ArtifactError, HdccError
from .files import PathLike, artifacts_in
from .format import artifact
from .format.model_file import COMPILED_MODEL, START
from .model import Model
from .program import Program

Source = PathLike | bytes
MOST_DEFAULT_THREADS = 16
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def load(
    source: Source, engine: str = "fast", threads: int | None = None, isa: str | None = None
) -> Any:
    """Open an artifact, from its path, its bytes or a result folder: a `Program` or a `Model`.

    By default a mesh runs on one thread, and a whole model on the cores that the process may use.
    `isa` forces a kernel set, as $HDCC_ISA does.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        return _open(data, data.startswith(START), engine, threads, isa)
    path, *others = artifacts_in(source)
    if others:
        names = ", ".join(map(str, [path, *others]))
        raise HdccError(f"{source} has several meshes; name one of them: {names}")
    try:
        return _open(path, COMPILED_MODEL.recognises(path), engine, threads, isa)
    except ArtifactError as error:
        raise ArtifactError(f"{path}: {error}") from None


def load_mesh(
    source: Source, engine: str = "fast", threads: int = 1, isa: str | None = None
) -> Program:
    """As `load`, where only a compiled mesh will do."""
    if not isinstance(program := load(source, engine, threads, isa), Program):
        name = "this" if isinstance(source, bytes) else source
        raise HdccError(f"{name} is a whole model, and a compiled mesh is needed here")
    return program


def load_whole(
    source: Source, engine: str = "fast", threads: int | None = None, isa: str | None = None
) -> Model:
    """As `load`, where only a whole model will do."""
    if not isinstance(model := load(source, engine, threads, isa), Model):
        name = "this" if isinstance(source, bytes) else source
        raise HdccError(f"{name} is a mesh: put it in a model with `hdcc compile MODEL --mesh`")
    return model


def _open(
    source: Path | bytes, whole: bool, engine: str, threads: int | None, isa: str | None
) -> Program | Model:
    if whole:
        return Model(source, engine, usable_cores() if threads is None else threads, isa)
    data = artifact.read(source) if isinstance(source, Path) else source
    return Program(data, engine, 1 if threads is None else threads, isa)


def usable_cores() -> int:
    """Those that the process is allowed on, and within its container's share of their time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, period = CPU_QUOTA.read_text().split() if CPU_QUOTA.exists() else ("max", "")
    share = MOST_DEFAULT_THREADS if quota == "max" else math.ceil(int(quota) / int(period))
    return min(cores or 1, share, MOST_DEFAULT_THREADS)
