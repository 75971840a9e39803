"""The path that gives a sequence's first token an update of its own.

Many models give that token an activation hundreds of times the usual size, and take it away again
near the end. What remains is all that they predict from, so a constant update can be far worse
than none. Next to the huge part, one token differs little from another, and the blocks are nearly
linear in that difference. So a regression of low rank serves, and the text for it is single tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compiler import Mesh
from ...compiler.mesh.regression import ReducedRank
from ..hosts import Window
from ..linear.gram import Floats, Gram, floored, partitioned
from ..linear.window_stats import with_weights
from .mix import Mix
from .outputs import summed_kl
from .store import States, Store
from .texts import Split

TOKENS_PER_CHANNEL, VALIDATION_TOKENS = 4, 128
RIDGE = 0.05
"""The regression's ridge, as a share of the median variance of a channel."""
SPECIAL_WEIGHT = 30.0
"""A BOS, or the first token of a chat template, weighs this many times all other tokens."""
GOOD_ENOUGH = 0.05
"""KL after one token. No more rank is spent below it."""
BITS = 8


@dataclass(frozen=True)
class FirstTokenPath:
    weights: dict[str, Floats]
    """`P`, `Q` and `b_first`."""
    report: dict[str, Any]

    @property
    def rank(self) -> int:
        return len(self.weights["P"])

    def added_to(self, mesh: Mesh) -> Mesh:
        bits = mesh.precision.get("weight_bits", {}) | {"P": BITS}
        mesh = with_weights(mesh, mesh.features, **mesh.weights | self.weights)
        return replace(mesh, precision=mesh.precision | {"weight_bits": bits, "on_grid": True})


def fit_first_token(
    store: Store,
    split: Split,
    window: Window,
    upstream: Sequence[Any],
    scale: float,
    ranks: Sequence[int],
) -> FirstTokenPath | None:
    """The lowest of `ranks` that is good enough, or the best. None if the update never varies."""
    host = store.host

    def captured(tokens: NDArray[np.int64]) -> tuple[States, States]:
        text = store.capture(Mix.dealt([tokens[:, None]]), window, upstream)
        x, y = text.read(range(len(tokens)))
        return x[:, 0], y[:, 0]

    tokens, weights = _training_tokens(store, split)
    x, y = captured(tokens)
    regression = _Regression(x / scale, (y - x) / scale, weights)
    if not regression.varies:
        return None
    tokens = split.validation.tokens[:, -split.scored :].ravel()
    tokens = np.random.default_rng([split.seed, 5]).permutation(tokens)[:VALIDATION_TOKENS]
    (x, y), run = captured(tokens), host.start(tokens[:, None])

    def final(states: NDArray[Any]) -> Any:
        return run.run(host.array(states[:, None]), window[1] + 1)[:, 0]

    native, paths, kls = final(y), {}, {}
    # Where the tokenizer opens every text, no other token is ever first in ordinary use.
    for rank in ranks[:1] if host.start_tokens else ranks:
        paths[rank] = w = regression.weights(rank)
        update = (x / scale @ w["P"][:, :-1].T + w["P"][:, -1]) @ w["Q"].T + w["b_first"]
        kls[rank] = summed_kl(host, native, final(x + scale * update)) / len(tokens)
        if kls[rank] <= GOOD_ENOUGH:
            break
    best = min(kls, key=kls.__getitem__)
    return FirstTokenPath(paths[best], {"rank": best, "kl": kls[best]})


def _training_tokens(store: Store, split: Split) -> tuple[NDArray[np.int64], Floats]:
    """The commonest tokens, and the special ones that really start passages, with their weights."""
    host, counts = store.host, split.train.counts(store.host.vocabulary)
    starts = {token for chunk in split.train.chunks for token in chunk[:, 0].tolist()}
    specials = sorted(starts & {*host.start_tokens, *host.tokenizer.all_special_ids})
    counts[specials] = 0
    common = np.argsort(-counts, kind="stable")[: TOKENS_PER_CHANNEL * host.width]
    common = common[counts[common] > 0]
    weights = np.sqrt(counts[common]) / np.sqrt(counts[common]).sum()
    return np.append(common, specials).astype(np.int64), np.append(
        weights, [SPECIAL_WEIGHT] * len(specials)
    )


class _Regression:
    def __init__(self, u: NDArray[Any], update: NDArray[Any], weights: Floats) -> None:
        gram, d = Gram.of(u, update, weights=weights), u.shape[1]
        self._mean, self._covariance, self._width = gram.mean, gram.covariance, d
        variances = self._covariance.diagonal()
        self.varies = bool(np.ptp(u, axis=0).any() and np.ptp(update, axis=0).any())
        self._ridge = RIDGE * np.median(floored(np.abs(variances[:d]), 1e-6))
        self._readers = ReducedRank.solve(*partitioned(self._covariance, d), self._ridge).readers

    def weights(self, rank: int) -> dict[str, Floats]:
        """`P` is rounded first, and the rest is fitted to that: a huge input would make even a
        small rounding by the compiler a large error.
        """
        d, readers = self._width, self._readers[:rank]
        peaks = floored(np.abs(readers).max(1, keepdims=True), 1e-9)
        levels = np.rint(readers / peaks * (2 ** (BITS - 1) - 1))
        inputs = self._covariance[:d, :d] + self._ridge * np.eye(d)
        spreads = np.sqrt(floored((levels @ inputs * levels).sum(1, keepdims=True), 1e-12))
        p = np.ldexp(levels, -np.frexp(spreads)[1])
        q = np.linalg.lstsq(p @ inputs @ p.T, p @ self._covariance[:d, d:], rcond=None)[0].T
        return {"P": np.column_stack([p, -p @ self._mean[:d]]), "Q": q, "b_first": self._mean[d:]}
