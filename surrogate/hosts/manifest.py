"""The part of a saved model's `hdcc.json` that its host needs to open it again."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HostManifest:
    host: str
    model: str | None = None
    extras: int | None = None
    own_code: bool | None = None
    """Whether the model's class is in the folder's Python files. None if hdcc.json does not say."""
