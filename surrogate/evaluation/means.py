"""The mean update of each window, for the control that adds nothing else."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compiler.graph.ops import Singles
from ...compiler.prompts import FITTING
from ..hosts import Host, Tokens, Window
from ..text.corpus import Article
from ..text.passages import Passages, draw_passages
from ..text.written import write
from .given import Given
from .protocol import Protocol

Means = dict[Window, NDArray[np.float32]]

MEAN_TOKENS = 64
MEAN_PASSAGES = 128
WRITTEN_MEAN_PASSAGES = 16


def training_means(
    host: Host, training: list[Article] | None, meshes: Sequence[Given], protocol: Protocol
) -> tuple[Means, dict[str, Any]]:
    """Each window's mean update, and its source. The scored text is never one."""
    recorded = {mesh.window: mesh.mean_update() for mesh in meshes}
    means = {w: mean for w, mean in recorded.items() if mean is not None and not training}
    sources = dict.fromkeys(means, "provenance")
    manifest: list[str] = []
    if lacking := [window for window in recorded if window not in means]:
        tokens = min(protocol.tokens, MEAN_TOKENS)
        count = MEAN_PASSAGES if training else WRITTEN_MEAN_PASSAGES
        passages = training_passages(host, training, count, tokens, protocol.seed)
        means |= _measured(host, passages, lacking)
        sources |= dict.fromkeys(lacking, "training text" if training else "written text")
        manifest = passages.articles
    account = {"sources": [sources[window] for window in recorded], "manifest": manifest}
    return {window: means[window] for window in recorded}, account


def training_passages(
    host: Host, training: list[Article] | None, count: int, tokens: int, seed: int
) -> Passages:
    """A control's text: from the given articles, or else written from the prompts for fitting."""
    if training:
        return draw_passages(host, training, count, tokens, seed)
    return write(host, FITTING, count, tokens, seed).passages()


def window_states(
    host: Host, tokens: Tokens, windows: Sequence[Window]
) -> dict[Window, tuple[Singles, Singles]]:
    """Each window's input and its update, in the native model."""
    places = {place for first, last in windows for place in (first, last + 1)}
    states = {place: host.numpy(own) for place, own in host.trajectory(tokens, places).items()}
    return {(a, b): (states[a], states[b + 1] - states[a]) for a, b in windows}


def _measured(host: Host, passages: Passages, windows: Sequence[Window]) -> Means:
    """The mean of a window's output minus its input, over every position of the passages."""
    totals = {window: np.zeros(host.width) for window in windows}
    for batch in host.batches(*passages.tokens.shape):
        for window, (_, update) in window_states(host, passages.tokens[batch], windows).items():
            totals[window] += update.sum((0, 1), dtype=np.float64)
    return {w: (total / passages.tokens.size).astype(np.float32) for w, total in totals.items()}
