"""From a model's stages to its file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...runtime import ArtifactError, HdccError, Model, load
from ...runtime.format.model_file import Stage, encode_model
from ...runtime.format.tokens import PackedTokens
from ...runtime.text.vocabulary import Text
from ...runtime.verify.models import known_logits
from ..compiled import Compiled, versions
from ..openings import Openings
from .companions import read_companions
from .native import Ids, NativeModel
from .passages import openings_as_tokens
from .probes import probe


@dataclass(frozen=True)
class Packer:
    native: NativeModel
    about: dict[str, Any]
    """What the record says, whatever the stages are."""
    tokens: PackedTokens

    @classmethod
    def of(cls, native: NativeModel, folder: Path, name: str) -> "Packer":
        companions, tokens = read_companions(folder, native.architecture.vocabulary)
        about = {
            "model": name,
            "family": native.kind,
            **companions,
            "blocks": native.depth,
            "width": native.architecture.width,
            "windows": [[mesh.first, mesh.last] for mesh in native.placements],
            "meshes": [_fit_of(mesh.program) for mesh in native.placements],
            "versions": versions(),
        }
        return cls(native, about, tokens)

    @cached_property
    def _text(self) -> Text | None:
        read = partial(self.tokens.unpack_tokenizer, self.native.architecture.vocabulary)
        return Text(read, self.about) if self.tokens.tokenizer else None

    def openings(self, openings: Openings, seed: int) -> list[list[int]]:
        return openings_as_tokens(self._text, openings, self.native.architecture.vocabulary, seed)

    def pack(self, stages: Sequence[Stage], record: dict[str, Any] | None = None) -> bytes:
        a = self.native.architecture
        whole = self.about | {"fingerprint": self.native.fingerprint} | (record or {})
        return encode_model(stages, a.vocabulary, a.context, whole, self.tokens)

    def run(self, stages: Sequence[Stage]) -> Model:
        try:
            model: Model = load(self.pack(stages))
        except ArtifactError as error:
            raise HdccError(f"the model does not fit the integer arithmetic: {error}") from None
        return model

    def finish(self, stages: Sequence[Stage], record: dict[str, Any], ids: Ids) -> Compiled:
        """Probe the model on the passages `ids`, and add what that found to the record."""
        fast = load(draft := self.pack(stages))
        probes = record["probes"] | probe(draft, fast, ids)
        record = record | {"probes": probes, "known_answer": known_logits(fast)}
        del draft, fast
        final = load(data := self.pack(stages, record))
        if known_logits(final) != record["known_answer"]:
            raise HdccError("the artifact changed when it was reloaded, which is a fault in hdcc")
        return Compiled(data, final.provenance | {"bytes": len(data), "sha256": final.digest})


def _fit_of(program: Any) -> dict[str, Any]:
    """What tells whether a text is held out from a mesh. Its stage has the rest of its record."""
    fit = program.provenance.get("mesh", {}).get("provenance") or {}
    return {key: fit[key] for key in ("articles", "marks", "spacing") if key in fit}
