"""What a compile gives, of a mesh or of a whole model."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from ..runtime.fast.native import DISTRIBUTION
from ..runtime.files import PathLike, replacing
from ..runtime.format.artifact import COMPILED_MESH
from ..runtime.format.model_file import COMPILED_MODEL, START, ModelFile


@dataclass(frozen=True)
class Compiled:
    source: bytes | ModelFile = field(repr=False)
    """A whole model stays in a temporary file, which lasts as long as this does."""
    report: dict[str, Any]
    """The artifact's record, with its size and hash."""

    @property
    def data(self) -> bytes:
        return b"".join(self._parts())

    @property
    def size(self) -> int:
        return len(self.source) if isinstance(self.source, bytes) else self.source.size

    def save(self, path: PathLike) -> None:
        whole = isinstance(self.source, ModelFile) or self.source.startswith(START)
        with replacing(path, COMPILED_MODEL if whole else COMPILED_MESH) as file:
            file.writelines(self._parts())

    def _parts(self) -> Iterable[bytes]:
        return [self.source] if isinstance(self.source, bytes) else self.source.parts()


def versions() -> dict[str, str]:
    return {name: version(name) for name in (DISTRIBUTION, "numpy", "numba")}
