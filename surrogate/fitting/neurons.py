"""Starting a mesh's gates as copies of the most useful neurons of the blocks that it replaces.

Gates that start at random must find such directions again, from far less text than the model had.
A copy is a regression of the neuron's input on what the mesh's gates see, so it needs no weights.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...compiler import Mesh
from ...compiler.graph.arrays import ArrayOps
from ...compiler.graph.ops import Array, Singles
from ...compiler.mesh.features import encoded, gates_of
from ...compiler.mesh.fisher import by_saliency
from ...compiler.progress import track
from ..hosts import Host, has_neurons, watching_neurons
from ..linear.gram import Floats, floored
from ..linear.reduced_rank import token_weights
from .store import Activations

TOKENS_PER_CHANNEL, MOST_TOKENS = 48, 1 << 16
COPY_RIDGE, CHOICE_RIDGE = 0.01, 0.1
SHORTLISTS = (2, 1.5, 1.25, 1)
"""Neurons still in the running after each round of the choice, for each gate."""


@dataclass(frozen=True)
class _Piece:
    """A chunk of passages, as rows without their first tokens, on the host."""

    tokens: NDArray[np.int64]
    x: Array
    seen: Array
    """What the gates see, and a column of ones."""
    missed: Array
    """What the linear mesh leaves of the update, in the metric, times `roots`."""
    roots: Array
    """The square root of each token's weight."""


def tokens_for(width: int) -> int:
    return min(TOKENS_PER_CHANNEL * width, MOST_TOKENS)


def copied_gates(
    host: Host, linear: Mesh, train: Activations, metric: Floats, count: int
) -> dict[str, Singles]:
    """Up to `count` rows of `G`, `g`, `V` and `v`. It is empty for a kind of MLP that the host
    cannot see into, such as a mixture of experts.
    """
    blocks = [n for n in range(train.window[0], train.window[1] + 1) if has_neurons(host, n)]
    if not blocks:
        return {}
    candidates = _Candidates(host, linear, train, metric)
    gates, values = candidates.copies(blocks)
    kept = candidates.best_alone(gates, values, round(SHORTLISTS[0] * count))
    kept = kept[candidates.best_together(gates[kept], values[kept], count)]
    gates, values = gates[kept], values[kept]
    return {"G": gates[:, :-1], "g": gates[:, -1], "V": values[:, :-1], "v": values[:, -1]}


class _Candidates:
    """The window's neurons, judged on the first chunks of the training text.

    A matrix's last column is its bias.
    """

    def __init__(self, host: Host, linear: Mesh, train: Activations, metric: Floats) -> None:
        self.host, self.train, self.scale = host, train, linear.scale
        self.weights = {key: host.array(weight) for key, weight in linear.weights.items()}
        self.metric = host.array(metric)
        self.tokens = tokens_for(host.width)
        rank = len(linear.weights["E"])
        self.gram = np.zeros((rank + 1, rank + 1))
        self.rows = self.piece_count = 0
        for piece in self.pieces():
            self.piece_count += 1
            self.gram += host.numpy(piece.seen.T @ piece.seen)
            self.rows += len(piece.seen)
        ridge = COPY_RIDGE * self.rows * np.eye(rank + 1)
        self.inverse = np.linalg.inv(self.gram + ridge).astype(np.float32)

    def pieces(self) -> Iterator[_Piece]:
        host, w, ops = self.host, self.weights, ArrayOps(self.host.xp)
        chunks = self.train.passages.chunks
        for tokens, (x, update) in zip(chunks, self.train.stream(self.tokens), strict=False):
            given = host.array(x)
            z = _later_rows(encoded(ops, w, given / self.scale))
            roots = _later_rows(host.array(np.sqrt(token_weights(update))[..., None]))
            missed = _later_rows(host.array(update)) / self.scale - z @ w["D"].T - w["b"]
            seen = host.xp.concatenate([ops.normalise(z, z), host.xp.ones_like(roots)], -1)
            yield _Piece(tokens, given, seen, host.product(missed, self.metric) * roots, roots)

    def copies(self, blocks: list[int]) -> tuple[Singles, Singles]:
        """Every neuron's gate and value, each with a spread of about 1."""
        host, (first, last) = self.host, self.train.window
        sums: dict[tuple[int, int], Singles] = {}
        progress = track(range(self.piece_count), "Copying neurons")
        for _, piece in zip(progress, self.pieces(), strict=True):
            with ExitStack() as stack:
                watched = [stack.enter_context(watching_neurons(host, n)) for n in blocks]
                host.start(piece.tokens).run(piece.x, first, last + 1)
            for block, inputs in zip(blocks, watched, strict=True):
                for role, rows in enumerate(inputs()):
                    rows = _later_rows(rows.reshape(*piece.tokens.shape, -1))
                    sums[block, role] = sums.get((block, role), 0) + self._sum(rows, piece.seen)
        gates = [self._standardised(sums.pop((block, 0)) @ self.inverse) for block in blocks]
        values = []
        for block, own in zip(blocks, gates, strict=True):
            if (block, 1) in sums:
                values.append(self._standardised(sums.pop((block, 1)) @ self.inverse))
            else:  # a plain neuron is a gate on a constant
                values.append(np.zeros_like(own))
                values[-1][:, -1] = 1
        return np.concatenate(gates), np.concatenate(values)

    def best_alone(self, gates: Singles, values: Singles, count: int) -> NDArray[np.intp]:
        """The neurons whose part that is not linear would each remove the most error."""
        squares, linear, helpful = self._feature_sums(gates, values, pairs=False)
        curved = floored(np.abs(squares - (linear @ self.inverse * linear).sum(1)), 1e-4)
        return by_saliency(curved, helpful / curved[:, None])[:count]

    def best_together(self, gates: Singles, values: Singles, count: int) -> NDArray[np.intp]:
        """Round by round, drops the neurons that a regression on all of them would miss least.

        The others make up for part of a neuron, as in Optimal Brain Surgeon.
        """
        gram, linear, helpful = self._feature_sums(gates, values, pairs=True)
        gram = gram - linear @ self.inverse @ linear.T
        sizes = np.sqrt(floored(np.abs(gram.diagonal()), 1e-4))[:, None]
        likeness, pulls, kept = gram / sizes / sizes.T, helpful / sizes, np.arange(len(gates))
        for share in SHORTLISTS[1:]:
            inverse = np.linalg.inv(likeness[np.ix_(kept, kept)] + CHOICE_RIDGE * np.eye(len(kept)))
            order = by_saliency(1 / inverse.diagonal(), inverse @ pulls[kept])
            kept = kept[order[: round(share * count)]]
        return kept

    def _feature_sums(self, gates: Singles, values: Singles, pairs: bool) -> list[Singles]:
        """The products of the features with themselves (or with `pairs`, each other), with `seen`,
        and with `missed`. The last leaves out the part of each feature that is linear in `seen`.
        """
        host, ops = self.host, ArrayOps(self.host.xp)
        matrices = [host.for_products(host.array(matrix.T)) for matrix in (gates, values)]
        totals: list[Singles] = []
        for piece in self.pieces():
            inputs = (ops.clip(host.product(piece.seen, matrix)) for matrix in matrices)
            f = gates_of(ops, *inputs) * piece.roots
            own = host.numpy(f.T @ f if pairs else (f * f).sum(0))
            parts = [own, self._sum(f, piece.seen), self._sum(f, piece.missed)]
            parts.append(self._sum(piece.seen, piece.missed))
            totals = [a + b for a, b in zip(totals, parts, strict=True)] if totals else parts
        own, linear, helpful, unexplained = totals
        return [own, linear, helpful - linear @ (self.inverse @ unexplained)]

    def _sum(self, left: Array, right: Array) -> Singles:
        return self.host.numpy(self.host.product(left.T, right))

    def _standardised(self, matrix: Singles) -> Singles:
        """A neuron that hardly varies is scaled by its mean, to stay inside the mesh's clips."""
        gram = (self.gram / self.rows).astype(np.float32)
        means, squares = matrix @ gram[-1], (matrix @ gram * matrix).sum(1)
        spreads = np.sqrt(np.maximum(squares - means**2, means**2 / 16))
        return np.asarray(matrix / floored(spreads, 1e-6)[:, None], np.float32)


def _later_rows(states: Array) -> Array:
    return states[:, 1:].reshape(-1, states.shape[-1])
