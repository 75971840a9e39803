"""What a compression is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...compiler.model.native import compilable_checkpoint
from ...compiler.sizing import parse_size
from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ..evaluation import Protocol
from ..fitting import Source
from ..fitting.jobs import sources
from ..hosts import Host, has_host, host_for, load_host
from .request import Request


@dataclass(frozen=True)
class Size:
    """Asks for a whole compiled model, in place of a `Request` for blocks to replace."""

    most: int | str | None = None
    """The size in bytes, or as in "70MB". By default, the smallest that passes the gate."""
    effort: float = 1.0
    passages: int | None = None
    """The most passages to fit on. By default, the effort decides."""
    meshes: bool = True
    """Whether the plan may replace parts of the model with meshes."""

    def __post_init__(self) -> None:
        if self.most is not None:
            parse_size(self.most)
        if self.passages is not None and self.passages < 1:
            raise HdccError(f"--passages is a count from 1, not {self.passages}")


@dataclass(frozen=True)
class Job:
    model: str
    """A folder, or a Hugging Face name."""
    request: Request | Size
    text: PathLike | None = None
    """The text to fit and choose on. With no `held_out`, some of it is set apart for the score."""
    held_out: PathLike | None = None
    exclude: Sequence[PathLike] = ()
    protocol: Protocol = field(default_factory=Protocol)
    """The held-out evaluation's settings. Fitting uses its tokens, scored positions and seed too.
    """
    host: str | None = None
    dtype: str | None = None
    column: str | None = None
    """The column that holds the text, where that is in a table."""
    blend: float | None = None
    """The share of the training text that the model writes, beside `text`."""
    trust_remote_code: bool = False
    revision: str | None = None
    adapter: PathLike | None = None

    @property
    def files(self) -> list[PathLike]:
        return [path for path in (self.text, self.held_out, *self.exclude) if path]

    @property
    def variant(self) -> dict[str, Any]:
        """The keywords that choose the model's revision and adapter."""
        return {"revision": self.revision, "adapter": self.adapter}

    @cached_property
    def hosted(self) -> bool:
        """With no host installed, a size still gives its model, and no held-out report."""
        return (
            not isinstance(self.request, Size)
            or self.host is not None
            or has_host(host_for(compilable_checkpoint(self.model, **self.variant), None))
        )

    def read(self) -> list[Source]:
        """The articles of `text`, and those of `held_out`."""
        paths, quote = [self.text, self.held_out], self.protocol.quote_text
        return sources(paths, self.column, self.exclude, self.blend, quote)

    def load(self, dtype: str | None, fast: bool = False) -> Host:
        trust = self.trust_remote_code
        return load_host(
            self.model, self.host, dtype=dtype, fast=fast, trust_remote_code=trust, **self.variant
        )

    @property
    def gate(self) -> dict[str, Any]:
        return {"kl": self.protocol.gate_kl, "agreement": self.protocol.gate_agreement}
