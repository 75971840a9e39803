"""From a model's stages to its file."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from ...runtime import ArtifactError, HdccError, Model, load_whole
from ...runtime.fast.native import DISTRIBUTION
from ...runtime.files import OPEN_FILES, PathLike
from ...runtime.format.model_file import Stages, encode_model, write_model
from ...runtime.format.tokens import PackedTokens
from ...runtime.heap import release_freed_memory
from ...runtime.text.vocabulary import Text
from ...runtime.verify.models import known_logits
from ..compiled import Compiled, versions
from ..prompts import Prompts
from .checkpoint import Checkpoint
from .companions import read_companions
from .native import Ids, NativeModel
from .passages import prompts_as_tokens
from .probes import probe


@dataclass(frozen=True)
class Packer:
    native: NativeModel
    about: dict[str, Any]
    """The entries of the record that do not depend on how the model is quantised."""
    tokens: PackedTokens
    scratch: PathLike | None
    """The folder for temporary files, or None for the system's."""

    @classmethod
    def of(
        cls, native: NativeModel, checkpoint: Checkpoint, name: str, scratch: PathLike | None = None
    ) -> "Packer":
        companions = read_companions(checkpoint, native.architecture.vocabulary)
        meshes = [own for own in native.placements if own.program is not None]
        skipped = [[own.first, own.last] for own in native.placements if own.program is None]
        about = {
            "model": name,
            "family": native.kind,
            **native.source,
            "passed_over": native.passed_over + companions.passed_over,
            **companions.record,
            "tokenizer": bool(companions.tokens.tokenizer),
            "blocks": native.depth,
            "width": native.architecture.width,
            "windows": [[mesh.first, mesh.last] for mesh in meshes],
            "meshes": [fit_of(mesh.program) for mesh in meshes],
            **({"skipped": skipped} if skipped else {}),
            "hdcc": version(DISTRIBUTION),
            "versions": versions(),
        }
        return cls(native, about, companions.tokens, scratch)

    @cached_property
    def text(self) -> Text | None:
        read = partial(self.tokens.unpack_tokenizer, self.native.architecture.vocabulary)
        return Text(read, self.about) if self.tokens.tokenizer else None

    def prompts(self, prompts: Prompts, seed: int) -> list[list[int]]:
        return prompts_as_tokens(self.text, prompts, self.native.architecture.vocabulary, seed)

    def pack(self, stages: Stages, record: dict[str, Any] | None = None) -> bytes:
        return encode_model(stages, *self._front(record or {}))

    def run(self, stages: Stages) -> Model:
        with self._written(stages, {}) as path:
            return load_whole(path, mapped=False)

    def finish(self, stages: Stages, record: dict[str, Any], ids: Ids) -> Compiled:
        """Probe the model on the passages `ids`, and add what that found to the record."""
        with self._written(stages, {}) as path:
            probes, known_answer = probe(path, ids)
        record = record | {"probes": record["probes"] | probes, "known_answer": known_answer}
        with self._written(stages, record) as path:
            final = load_whole(path, mapped=False)
        if known_logits(final) != known_answer:
            raise HdccError("the artifact changed when it was reloaded, which is a fault in hdcc")
        report = final.provenance | {"bytes": final.size, "sha256": final.digest}
        return Compiled(final.file, report)

    def _front(self, record: dict[str, Any]) -> tuple[int, int, dict[str, Any], PackedTokens]:
        a, about = self.native.architecture, self.about | {"fingerprint": self.native.fingerprint}
        return a.vocabulary, a.context, about | record, self.tokens

    @contextmanager
    def _written(self, stages: Stages, record: dict[str, Any]) -> Iterator[Path]:
        """A model that is loaded from the file can still read it afterwards."""
        with temporary_file(self.scratch) as (file, path):
            write_model(file, stages, *self._front(record))
            release_freed_memory()
            try:
                yield path
            except ArtifactError as error:
                why = str(error).removeprefix(f"{path}: ")
                raise HdccError(f"the model does not fit the integer arithmetic: {why}") from None


@contextmanager
def temporary_file(folder: PathLike | None) -> Iterator[tuple[IO[bytes], Path]]:
    """A temporary file, and a path that opens it.

    On Linux it has no name in `folder`, so that not even a killed process leaves it behind.
    """
    if sys.platform == "linux" and OPEN_FILES.is_dir():
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file, OPEN_FILES / str(file.fileno())
    else:
        # On Windows, a file that deletes itself could not be opened by its name.
        with tempfile.NamedTemporaryFile(dir=folder, prefix="hdcc-draft-", delete=False) as named:
            try:
                yield named, Path(named.name)
            finally:
                named.close()
                Path(named.name).unlink()


def fit_of(program: Any) -> dict[str, Any]:
    """The part of a mesh's record that identifies the text that it was fitted on."""
    fit = program.provenance.get("mesh", {}).get("provenance") or {}
    return {key: fit[key] for key in ("articles", "marks", "spacing") if key in fit}
