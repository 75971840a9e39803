"""What a compile gives, of a mesh or of a whole model."""

from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from ..runtime.fast.native import DISTRIBUTION
from ..runtime.files import PathLike, replacing
from ..runtime.format.artifact import COMPILED_MESH
from ..runtime.format.model_file import COMPILED_MODEL, START


@dataclass(frozen=True)
class Compiled:
    data: bytes = field(repr=False)
    report: dict[str, Any]
    """The artifact's record, with its size and hash."""

    def save(self, path: PathLike) -> None:
        with replacing(
            path, COMPILED_MODEL if self.data.startswith(START) else COMPILED_MESH
        ) as file:
            file.write(self.data)


def versions() -> dict[str, str]:
    return {name: version(name) for name in (DISTRIBUTION, "numpy", "numba")}
