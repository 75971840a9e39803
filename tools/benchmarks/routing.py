"""How often the integer model gives a token other experts than the floating one, and the cost."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from ...compiler.graph.block_arrays import BlockArrays
from ...compiler.graph.ops import Array
from ...compiler.model.native import Ids, NativeModel
from ...compiler.model.probes import Reference
from ...runtime import Model, load_whole
from ...runtime.literal.model import CHUNK_TOKENS
from ...runtime.literal.step import Notes
from .held_out import HeldOut
from .markdown import Results, Rows, Table
from .model_files import ModelFiles
from .run import EXPERTS, TINY_EXPERTS, Figures, Parts, Run


def parts(run: Run) -> Parts:
    model, tokens = run.choose((EXPERTS, CHUNK_TOKENS), quick=(TINY_EXPERTS, 4))
    return {model: partial(measure, ModelFiles(run, model), tokens)}


def measure(files: ModelFiles, tokens: int) -> Figures:
    ids, path = HeldOut(files, 1, tokens).tokens, files.path("8-bit")
    literal, native = load_whole(path, "literal"), NativeModel(files.source)
    chosen = np.stack([_integer_choices(literal, passage) for passage in ids], axis=1)
    reference, free = Reference(native, ids), _Routed()
    native.last(ids, free)
    differs = np.sort(chosen) != np.sort(free.chosen)
    return {
        "tokens": ids.size,
        "differs": float(differs.any(axis=-1).mean()),
        "kl": reference.distance(load_whole(path)).kl,
        "kl_of_routing": reference.kl_from(native.last(ids, _Routed(chosen))),
    }


def _integer_choices(literal: Model, passage: Ids) -> Array:
    """As [block, token, rank]."""
    engine: Any = literal.engine
    notes = {stage: Notes([], counts=False) for stage in engine.running}
    engine.run(engine.new_cache(), passage, np.empty((0, 0), np.float32), notes=notes)
    signals = (signal for own in notes.values() for signal in own.signals)
    return np.array([words for signal, words in signals if signal.name.endswith("route_chosen")])


class _Routed(BlockArrays):
    """Records each block's choices of experts. It makes those that it is given, if any."""

    def __init__(self, given: Iterable[Array] = ()) -> None:
        self._given, self.chosen = iter(given), list[Array]()

    def route(self, scores: Array, chosen: int, among_all: bool) -> Array:
        self.chosen.append(best := next(self._given, np.argsort(-scores)[..., :chosen]))
        shares = super().route(scores, scores.shape[-1], among_all)
        weights = np.zeros_like(shares)
        np.put_along_axis(weights, best, np.take_along_axis(shares, best, -1), -1)
        return weights if among_all else weights / weights.sum(axis=-1, keepdims=True)


def table(results: Results) -> Rows:
    yield "model", "tokens", "choices that differ", "KL", "KL of the routing alone"
    for model, own in results.of("routing").items():
        kls = (f"{own[key]:.4f}" for key in ("kl", "kl_of_routing"))
        yield model, own["tokens"], f"{own['differs']:.1%}", *kls


TABLES: dict[str, Table] = {"routing": table}
