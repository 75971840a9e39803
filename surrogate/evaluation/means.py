"""The mean update of each window, for the control that adds nothing else."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compiler.prompts import FITTING
from ..hosts import Host, Window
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
        if training:
            passages = draw_passages(host, training, MEAN_PASSAGES, tokens, protocol.seed)
        else:
            passages = write(host, FITTING, WRITTEN_MEAN_PASSAGES, tokens, protocol.seed).passages()
        means |= _measured(host, passages, lacking)
        sources |= dict.fromkeys(lacking, "training text" if training else "written text")
        manifest = passages.articles
    account = {"sources": [sources[window] for window in recorded], "manifest": manifest}
    return {window: means[window] for window in recorded}, account


def _measured(host: Host, passages: Passages, windows: Sequence[Window]) -> Means:
    """The mean of a window's output minus its input, over every position of the passages."""
    totals = {window: np.zeros(host.width) for window in windows}
    places = {place for first, last in windows for place in (first, last + 1)}
    for batch in host.batches(*passages.tokens.shape):
        states = host.trajectory(passages.tokens[batch], places)
        for (first, last), total in totals.items():
            total += host.numpy(states[last + 1] - states[first]).sum((0, 1), dtype=np.float64)
    return {w: (total / passages.tokens.size).astype(np.float32) for w, total in totals.items()}
