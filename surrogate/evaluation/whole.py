"""The rows for whole compiled models: the given ones, and the controls for the first's meshes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compiler.mesh.placement import same_embeddings
from ...compiler.model.swapping import swap_stages
from ...compiler.names import is_local, short_name
from ...runtime import Model, ModelStream
from ...runtime.errors import HdccError
from .. import sharding
from ..hosts import Host, Tokens
from ..patching import fingerprint
from ..text.corpus import Article
from ..text.passages import Passages
from .comparison import Comparison, rival_key, seen_by_label
from .decoding import Decoder, in_host
from .given import Opened
from .integer_controls import Controls, fit_controls
from .protocol import Protocol
from .scores import RowScores, Scores, score_in_turn, score_logits

POSITIONS_AT_ONCE = 192
"""A long passage's logits would not fit in memory together."""


class Variants:
    """One compiled model, with other things in its windows. Only the last one used is in memory."""

    def __init__(self, model: Model, swaps: Controls, engine: str = "fast") -> None:
        self._model, self.swaps, self._engine = model, swaps, engine
        self._loaded: dict[str, Model] = {}
        self.sizes: dict[str, int] = {}
        """The bytes of each variant that has been made."""

    def model(self, key: str) -> Model:
        if key not in self._loaded:
            self._loaded.clear()
            self._loaded[key] = swap_stages(self._model, self.swaps[key], self._engine)
            self.sizes[key] = self._loaded[key].size
        return self._loaded[key]

    def logits(self, key: str, tokens: Tokens, scored: int) -> Iterator[NDArray[np.float32]]:
        return last_logits(self.model(key), tokens, scored)


class WholeComparison(Comparison):
    def __init__(
        self,
        host: Host,
        name: str,
        models: Sequence[Opened],
        training: list[Article] | None,
        protocol: Protocol,
    ) -> None:
        """The first of `models` is under test. One compiled from another model is refused."""
        keys = ["joint", *map(rival_key, range(1, len(models)))]
        self.host, self._models = host, dict(zip(keys, models, strict=True))
        for model in models:
            _check_origin(host, name, model)
        joint, controls = models[0].program, Controls()
        if protocol.controls and joint.meshes:
            fit = partial(fit_controls, host, joint.meshes, training, protocol)
            controls, self.mean = sharding.led(fit)
        self._controls = Variants(joint, controls, protocol.engine)
        self.labels = {
            key: ("" if key == "joint" else "against: ") + _label(model)
            for key, model in self._models.items()
        } | {key: key for key in (*controls, "native")}
        self.seen = seen_by_label(
            (_label(model), fitting) for model in models for fitting in _fittings(model.program)
        )
        self.running = {"native": in_host(host)} | {
            key: partial(_decoding, model.program) for key, model in self._models.items()
        }
        if controls:
            self.running["skip"] = lambda: _decoding(self._controls.model("skip"))

    def describe(self, key: str, scores: RowScores) -> dict[str, Any]:
        row: dict[str, Any] = {
            "label": self.labels[key],
            "meshes": [],
            "windows": [],
            "final_change": None,
        }
        if key == "native":
            return row | {"bytes_replaced": 0, "bytes_added": 0}
        row["bytes_replaced"] = self.host.weight_bytes()
        if key in self._controls.swaps:
            return row | {"bytes_added": self._controls.sizes[key]}
        model = self._models[key].program
        return row | {
            "artifact": {
                "path": self._models[key].file,
                "sha256": model.digest,
                "model": model.name,
                "meshes": [list(window) for window in model.meshes],
                "skipped": [list(window) for window in model.skipped],
                "bytes": model.size,
            },
            "bytes_added": model.size,
        }

    def _score(self, passages: Passages, scored: int, keys: Collection[str]) -> Scores:
        rows = {key: partial(last_logits, model.program) for key, model in self._models.items()}
        rows |= {key: partial(self._controls.logits, key) for key in self._controls.swaps}
        score = score_in_turn if len(self._controls.swaps.keys() & keys) > 1 else score_logits
        return score(self.host, passages, {key: rows.get(key) for key in keys}, scored)


def whole_models(sets: Sequence[Sequence[Opened]]) -> list[Opened]:
    """The whole model of each set, or none if all are sets of meshes. A mixture is refused."""
    found = [one for each in sets for one in each if isinstance(one.program, Model)]
    if found and any(len(each) > 1 or not isinstance(each[0].program, Model) for each in sets):
        raise HdccError(
            f"{_label(found[0])} is a whole model, so it runs alone, and is compared only with "
            "other whole models: give each of those an --against of its own"
        )
    return found


def _fittings(model: Model) -> list[dict[str, Any]]:
    """What its meshes recorded of their text, and what its own rounding did."""
    record = model.provenance
    return [*record["meshes"], *([record["fitting"]] if "fitting" in record else [])]


def _label(model: Opened) -> str:
    return model.file or "the compiled model"


def _check_origin(host: Host, name: str, opened: Opened) -> None:
    model, label = opened.program, _label(opened)
    if not model.name or not {"blocks", "meshes"} <= model.provenance.keys():
        raise HdccError(f"{label} does not record what it was compiled from: compile it again")
    refusal = f"{label}, compiled from {model.name}, is of another model than {host.name}"
    sizes = {
        "tokens in its vocabulary": (model.vocabulary, host.vocabulary),
        "blocks": (model.provenance["blocks"], host.depth),
        "channels": (model.width, host.width),
    }
    for what, (own, native) in sizes.items():
        if own != native:
            raise HdccError(f"{refusal}: it has {own:,} {what}, and that model has {native:,}")
    if model.file.packed_tokenizer:
        tokens_by_id = {number: token for token, number in host.tokenizer.get_vocab().items()}
        for token, number in model.text.tokenizer.get_vocab().items():
            if tokens_by_id.get(number, token) != token:
                raise HdccError(f"{refusal}: their tokenizers give the same numbers to other text")
    recorded = model.provenance.get("fingerprint")
    if recorded and not same_embeddings(recorded, fingerprint(host.model)):
        raise HdccError(f"{refusal}: their embeddings differ")
    named = not is_local(model.name) and not is_local(name)
    if named and short_name(model.name).casefold() != short_name(name).casefold():
        raise HdccError(
            f"{refusal}. If that is a copy of the same model, say so with --name {model.name}"
        )


def last_logits(model: Model, tokens: Tokens, scored: int) -> Iterator[NDArray[np.float32]]:
    """The logits of the last `scored` positions. The head does not run for the others."""
    stream, unscored = model.stream(), len(tokens) - scored
    if unscored:
        stream(tokens[:unscored], last=True)
    for start in range(unscored, len(tokens), POSITIONS_AT_ONCE):
        yield from stream(tokens[start : start + POSITIONS_AT_ONCE])


@contextmanager
def _decoding(model: Model) -> Iterator[Decoder]:
    streams: list[ModelStream] = []

    def step(tokens: Tokens) -> NDArray[np.float32]:
        streams.extend(model.stream() for _ in tokens[len(streams) :])
        return model.advance(streams, tokens.ravel(), [tokens.shape[1]] * len(tokens), last=True)

    yield step
