"""Opening an artifact, whichever kind it is."""

import re
from pathlib import Path
from typing import Any

from .cores import available_cores
from .errors import ArtifactError, HdccError, MissingFileError
from .files import PathLike, artifacts_in, beginning_with, compile_first
from .format import artifact
from .format.model_file import COMPILED_MODEL, START
from .hub import WORD
from .model import Model
from .model_cache import located
from .program import Program

Source = PathLike | bytes
Draft = Source | Model | bool
MOST_DEFAULT_THREADS = 16
GGUF = beginning_with("a GGUF file", b"GGUF")
HUB_NAME = re.compile(rf"({WORD}/)?{WORD}")


def load(
    source: Source,
    engine: str = "fast",
    threads: int | None = None,
    isa: str | None = None,
    draft: Draft = True,
    mapped: bool = True,
) -> Any:
    """Open an artifact, from its path, its bytes or a result folder: a `Program` or a `Model`.

    A string that is no path may name a repository on the Hub that holds one, as `owner/model`.

    By default a mesh runs on one thread, and a whole model on the cores that the process may use.
    `isa` forces a kernel set, as $HDCC_ISA does.

    A model guesses ahead as it writes, which changes no reply. `draft` names a smaller model with
    the same tokens to guess with, or is False for no guessing.

    A large model's weights are packed once into a cache, and mapped from there. With `mapped` off,
    they are read into the process's own memory, and nothing is written.
    """
    if not isinstance(draft, bool | Model):
        draft = load_whole(draft, engine, threads, isa, False, mapped)
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        return _open(data, data.startswith(START), engine, threads, isa, draft, mapped)
    path, *others = artifacts_in(located(source) if isinstance(source, str) else source)
    if others:
        names = ", ".join(map(str, [path, *others]))
        raise HdccError(f"{source} has several meshes; name one of them: {names}")
    _refuse_other_inputs(path)
    try:
        return _open(path, COMPILED_MODEL.recognises(path), engine, threads, isa, draft, mapped)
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
    source: Source,
    engine: str = "fast",
    threads: int | None = None,
    isa: str | None = None,
    draft: Draft = True,
    mapped: bool = True,
) -> Model:
    """As `load`, where only a whole model will do."""
    if not isinstance(model := load(source, engine, threads, isa, draft, mapped), Model):
        name = "this" if isinstance(source, bytes) else source
        raise HdccError(f"{name} is a mesh: put it in a model with `hdcc compile MODEL --mesh`")
    return model


def _refuse_other_inputs(path: Path) -> None:
    """Says what to do next with the things that people give in place of a compiled model."""
    if not path.exists():
        message = f"No such file or directory: '{path}'"
        if HUB_NAME.fullmatch(str(path)) and path.suffix not in (".hdc", ".npz", ".gguf"):
            message += f". A model on the Hugging Face Hub is compiled first. {compile_first(path)}"
        raise MissingFileError(message)
    if path.is_file() and GGUF.recognises(path):
        raise ArtifactError(
            f"{path} is a GGUF file, which hdcc does not read. Find the checkpoint that it was "
            f"made from, as a folder or a name on the Hugging Face Hub. {compile_first('NAME')}"
        )
    if path.suffix == ".safetensors" or path.name in ("config.json", "pytorch_model.bin"):
        raise ArtifactError(
            f"{path} is one file of a checkpoint, whose whole folder is compiled first. "
            f"{compile_first(path.parent)}"
        )


def _open(
    source: Path | bytes,
    whole: bool,
    engine: str,
    threads: int | None,
    isa: str | None,
    draft: Model | bool,
    mapped: bool,
) -> Program | Model:
    if whole:
        return Model(
            source, engine, usable_cores() if threads is None else threads, isa, draft, mapped
        )
    if isinstance(draft, Model):
        raise HdccError("a draft is for a whole model, and this is a mesh")
    data = artifact.read(source) if isinstance(source, Path) else source
    return Program(data, engine, 1 if threads is None else threads, isa)


def usable_cores() -> int:
    """The default number of threads for a whole model."""
    return min(available_cores(), MOST_DEFAULT_THREADS)
