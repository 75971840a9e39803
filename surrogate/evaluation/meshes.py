"""The rows for meshes inside a floating model: the given ones, their rivals, and the controls."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...compiler.graph.ops import Array
from ...compiler.mesh.placement import place
from ...runtime.errors import HdccError
from .. import sharding
from ..hosts import Host
from ..hosts.runs import runs
from ..patching import fingerprint, patched
from ..text.corpus import Article
from ..text.passages import Passages
from .comparison import Comparison, rival_key, seen_by_label
from .decoding import in_host
from .given import Given
from .means import Means, training_means
from .protocol import Protocol
from .scores import Replacement, RowScores, Scores, replacement, score


@dataclass(frozen=True)
class Entry:
    label: str
    row: list[Replacement]
    bytes_added: int = 0
    meshes: Sequence[Given] = ()


class MeshComparison(Comparison):
    def __init__(
        self,
        host: Host,
        name: str,
        sets: Sequence[list[Given]],
        training: list[Article] | None,
        protocol: Protocol,
    ) -> None:
        """The first of `sets` is under test. Any set that `attach` would refuse is refused."""
        self.host, self._entries = host, _mesh_entries(host, name, sets[0], sets[1:])
        means, self.mean = sharding.led(partial(training_means, host, training, sets[0], protocol))
        self._entries |= _control_entries(host, means)
        self.labels = {key: entry.label for key, entry in self._entries.items()}
        self.seen = seen_by_label((mesh.label, mesh.fitting) for meshes in sets for mesh in meshes)
        self.running = {
            "native": in_host(host),
            "skip": in_host(host, partial(patched, host.model, skip=list(means))),
        }
        for key, meshes in zip(["joint", *map(rival_key, range(1, len(sets)))], sets, strict=True):
            programs, blocks = [m.program for m in meshes], [m.window for m in meshes]
            swap = partial(patched, host.model, *programs, blocks=blocks, name=name)
            self.running[key] = in_host(host, swap)

    def describe(self, key: str, scores: RowScores) -> dict[str, Any]:
        entry = self._entries[key]
        replaced = [step.window for step in entry.row if step.apply is not None]
        blocks = [index for first, last in replaced for index in range(first, last + 1)]
        return {
            "label": entry.label,
            "meshes": [mesh.describe() for mesh in entry.meshes],
            "windows": [
                {"blocks": list(step.window), "input": "altered" if change else "native"}
                | {"input_change": change}
                for step, change in zip(entry.row, scores.input_change.max(0).tolist(), strict=True)
            ],
            "final_change": float(scores.final_change.max()),
            "bytes_replaced": sum(map(self.host.block_bytes, blocks)),
            "bytes_added": entry.bytes_added,
        }

    def _score(self, passages: Passages, scored: int, keys: Collection[str]) -> Scores:
        """Figures from a harness that does not reproduce the model would mean nothing."""
        scores = score(self.host, passages, {key: self._entries[key].row for key in keys}, scored)
        for key, row in scores.rows.items():
            if row.input_change[:, 0].max() > 0:
                raise HdccError(f"{self.labels[key]} did not receive the native input")
            if key == "native" and (change := row.final_change.max()) > 0:
                raise HdccError(
                    f"the native control is off the model's own final states by {change:.3g}"
                )
        return scores


def _mesh_entries(
    host: Host, name: str, meshes: list[Given], against: Sequence[list[Given]]
) -> dict[str, Entry]:
    known = fingerprint(host.model)

    def entry(given: list[Given], role: str) -> Entry:
        programs, blocks = [mesh.program for mesh in given], [mesh.window for mesh in given]
        windows = place(
            programs,
            width=host.width,
            depth=host.depth,
            name=name,
            blocks=blocks,
            fingerprint=known,
        )
        row = [replacement(host, run.program, (run.first, run.last)) for run in runs(windows)]
        label = role + " + ".join(mesh.label for mesh in given)
        return Entry(label, row, sum(mesh.size for mesh in given), given)

    entries = {"joint": entry(meshes, "")}
    if len(meshes) > 1:
        entries |= {"alone-{}-{}".format(*m.window): entry([m], "alone: ") for m in meshes}
    return entries | {rival_key(n): entry(one, "against: ") for n, one in enumerate(against, 1)}


def _control_entries(host: Host, means: Means) -> dict[str, Entry]:
    def adding(mean: Array) -> Callable[[Array], Array]:
        return lambda x: x + mean

    shifted = [Replacement(window, adding(host.array(mean))) for window, mean in means.items()]
    return {
        "mean": Entry("mean", shifted, sum(mean.nbytes for mean in means.values())),
        "skip": Entry("skip", [Replacement(window, lambda x: x) for window in means]),
        "native": Entry("native", [Replacement(window, None) for window in means]),
    }
