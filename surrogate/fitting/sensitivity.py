"""How much the model's output cares about each direction of a window's output."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from ...compiler.graph.ops import Array
from ...compiler.mesh.fisher import fisher_probe
from ...compiler.progress import track
from ..hosts import Host, Pass
from ..linear.gram import Floats, Gram, floored, power
from ..linear.window_stats import token_sizes
from .learner import Latent
from .mix import Mix, Numbers
from .store import Activations

SHORTLIST = 8192
TOKENS_AT_ONCE = 512
DAMPING = 0.02


class Shortlist:
    """The rows of the head that training multiplies: a batch's own tokens, and the commonest."""

    def __init__(self, host: Host, train: Mix) -> None:
        self._host = host
        self._common = np.argsort(-train.counts(host.vocabulary), kind="stable")[:SHORTLIST]

    def for_batch(self, tokens: NDArray[np.int64]) -> Array | None:
        if self._host.vocabulary <= SHORTLIST:
            return None
        own = np.unique(tokens)
        # The size is constant, so that the framework reuses its kernels and its memory.
        both = np.concatenate([own, self._common[~np.isin(self._common, own)]])
        return self._host.array(both[:SHORTLIST])


def later_logits(host: Host, final: Array, vocabulary: Array | None) -> Array:
    """The logits of every position but the first, [positions, vocabulary]."""
    return host.logits(final[:, 1:].reshape(-1, host.width), vocabulary)


def fisher_matrix(host: Host, train: Activations, tokens: int, seed: int) -> Gram:
    """The Fisher matrix of the blocks after the window: the Gram matrix of gradients at `y`."""
    shortlist, random = Shortlist(host, train.passages), np.random.default_rng([seed, 1])
    batches = train.passages.batches(TOKENS_AT_ONCE, [seed, 1])[: max(1, tokens // TOKENS_AT_ONCE)]

    def probe(run: Pass, vocabulary: Array | None, at: Latent) -> Array:
        logits = later_logits(host, run.run(at["y"], train.window[1] + 1), vocabulary)
        probes = [fisher_probe(row, random)[0] for row in host.numpy(logits)]
        return (host.array(probes) * logits).sum()

    def gram_of(batch: Numbers) -> Gram:
        ids = train.passages.rows(batch)[:, :TOKENS_AT_ONCE]
        y = host.array(train.y.read(batch.tolist(), ids.shape[1]))
        loss = partial(probe, host.start(ids), shortlist.for_batch(ids))
        gradients = host.numpy(host.gradient(loss, {"y": y})[1]["y"])
        # Large gradients are weighted down, so that a few tokens do not decide the metric.
        return Gram.of(gradients[:, 1:], weights=1 / floored(token_sizes(gradients[:, 1:]), 0.01))

    return Gram.merge(map(gram_of, track(batches, "Measuring sensitivity")))


def metric_of(fisher: Gram) -> Floats:
    """`|error @ metric|^2` is about proportional to the KL that a small error causes."""
    return power(fisher.matrix, 0.5, DAMPING)
