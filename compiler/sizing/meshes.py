"""The meshes that a plan may have, as parts of a block, so that they are rounded as its maps are.

One that replaces a window or an attention encodes its input, remembers some of that, and decodes.
One that replaces an MLP has gates alone, which are the most useful of that MLP's own neurons.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..graph.arrays import ArrayOps
from ..graph.block_arrays import BlockArrays
from ..graph.block_ops import MEMORY_SHIFTS, memory_channels
from ..graph.ops import Array, Singles
from ..mesh.regression import ReducedRank, ridge_solve
from ..model.architecture import Architecture, Part, Parts
from ..model.decoder import normed
from ..model.plan import Map, Weighting
from ..model.targets import Targets
from ..quantise.hessian import FirstToken, damping
from ..quantise.outliers import floored, ordinary_tokens, squared_norms
from .sensitivity import RowSensitivities

HALVES = {"attention": ("qkv", "out"), "mlp": ("up", "down")}
METRIC_DAMPING = 0.3


class PlannedMesh(NamedTuple):
    replaces: Literal["window", "attention", "mlp"]
    first: int
    last: int
    size: int = 0
    """Its rank, or its number of gates."""

    @property
    def halves(self) -> range:
        """The half-blocks that it replaces, where block n has the halves 2n and 2n + 1."""
        start, stop = 2 * self.first, 2 * self.last + 2
        return range(start + (self.replaces == "mlp"), stop - (self.replaces == "attention"))

    @property
    def replaced(self) -> list[Map]:
        names = list(HALVES.values())
        return [Map(name, half // 2) for half in self.halves for name in names[half % 2]]


class MeshFitter(NamedTuple):
    """Puts a planned mesh in its block, when the quantiser gets there."""

    mesh: PlannedMesh
    architecture: Architecture
    sensitivities: RowSensitivities

    @property
    def blocks(self) -> range:
        return range(self.mesh.first, self.mesh.last + 1)

    def fit(
        self, parts: Parts, x: Singles, targets: Targets, update: Singles
    ) -> tuple[Parts, dict[str, Weighting]]:
        mesh = self.mesh
        if mesh.replaces == "mlp":
            return with_neurons(parts, self.sensitivities.neurons(mesh.first, mesh.size)), {}
        targets.outputs["decoder"] = update if mesh.replaces == "window" else targets.outputs["out"]
        parts = with_mesh(parts, mesh, {})
        first, metric = self.sensitivities.weighting(mesh.replaced[-1])
        seen = seen_by_mesh(self.architecture, parts, x)
        [maps] = fitted_maps(seen, targets.wanted("decoder", parts), metric, [mesh.size])
        # A mesh drops what it encodes of the first token, and gives that token a bias instead.
        return {**parts, **maps}, {
            "encoder": Weighting(FirstToken(weight=1, own_bias=False)),
            "decoder": Weighting(first._replace(own_bias=True), metric),
        }


def with_neurons(parts: Parts, neurons: Array) -> Parts:
    """The block, with only these neurons in its MLP."""
    up, down = parts["up"], parts["down"]
    rows = rows_of(neurons, len(up.weight), down.weight.shape[1])
    return {
        **parts,
        "up": Part(up.weight[rows], None if up.bias is None else up.bias[rows]),
        "down": Part(np.ascontiguousarray(down.weight[:, neurons]), down.bias),
    }


def rows_of(neurons: Array, rows: int, total: int) -> Array:
    """These neurons' rows in an MLP's first matrix, which has two for each if it is gated."""
    return np.concatenate([neurons + start for start in range(0, rows, total)])


def with_mesh(parts: Parts, mesh: PlannedMesh, maps: Parts) -> Parts:
    """`parts` are those of the first block that it replaces, and `maps` are from `fitted_maps`."""
    kept = ["attention_norm"] if mesh.replaces == "window" else parts.keys() - HALVES["attention"]
    return {**{name: parts[name] for name in kept if name in parts}, **maps}


def seen_by_mesh(a: Architecture, parts: Parts, x: Singles) -> Singles:
    """A mesh keeps the first norm of the first block that it replaces."""
    norm = parts.get("attention_norm")
    return x if norm is None else np.asarray(normed(BlockArrays(), a, norm, x))


def fitted_maps(
    seen: Singles, update: Singles, metric: Singles | None, ranks: Sequence[int]
) -> Iterator[Parts]:
    """For each rank, the encoder and the decoder that best give `update` from `seen`.

    Both are [passages, tokens, channels]. Errors are judged by `metric`, which is the Hessian
    of the update. The first token is left to a bias of its own.
    """
    usual = ordinary_tokens(seen) & ordinary_tokens(update)
    usual = usual if usual.any() else ordinary_tokens(seen)

    def rows(x: Singles) -> Singles:
        own = x.reshape(len(usual), -1)[usual]
        return np.asarray(own - own.mean(axis=0))

    centre = seen.reshape(len(usual), -1)[usual].mean(axis=0)
    spread = floored(rows(seen).std(axis=0).astype(float)).astype(np.float32)
    standard = ArrayOps().zero_first((seen - centre) / spread)
    present, wanted = rows(standard), rows(update)
    judged = wanted if metric is None else wanted @ _root(metric)
    hessian = present.T @ present

    linear = ReducedRank.solve(*_ridged(present, judged, len(present)))
    left, readers = judged - present @ linear.weights, []
    for shift in MEMORY_SHIFTS:
        memory = rows(ArrayOps().decay(standard, shift))
        readers.append(ReducedRank.solve(*_ridged(memory, left, len(left) // shift + 1)).readers)
    readers.append(linear.readers)
    for rank in ranks:
        counts = [own.stop - own.start for own in memory_channels(rank)]
        taken = zip(readers, [*counts, rank - sum(counts)], strict=True)
        encoder = np.vstack([directions[:count] for directions, count in taken])
        variances = np.einsum("rc,rc->r", encoder @ hessian, encoder) / len(present)
        encoder /= np.sqrt(np.maximum(variances, 1e-30))[:, None]
        features = BlockArrays().remember(standard @ encoder.T)
        sizes: Singles = np.sqrt(squared_norms(rows(features).T))
        decoder = ridge_solve(*_ridged(rows(features) / sizes, wanted, len(wanted))).T / sizes
        bias = (update - features @ decoder.T).reshape(len(usual), -1)[usual].mean(axis=0)
        yield {
            "encoder": Part(encoder / spread, -encoder @ (centre / spread)),
            "decoder": Part(np.ascontiguousarray(decoder), bias),
        }


def _root(metric: Singles) -> Singles:
    unit = metric / (metric.diagonal().mean() + np.float32(1e-30))
    return np.linalg.cholesky(unit + METRIC_DAMPING * np.eye(len(unit), dtype=np.float32))


def _ridged(given: Singles, wanted: Singles, tokens: int) -> tuple[Singles, Singles, float]:
    """A regression's products and its ridge, for rows that are worth so many independent tokens."""
    gram = given.T @ given
    return gram, given.T @ wanted, damping(len(gram), tokens) * gram.diagonal().mean() + 1e-20
