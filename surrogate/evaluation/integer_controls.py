"""The controls for the meshes of a whole model, as programs that can take their stages' places."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...compiler import compile_mesh
from ...compiler.graph.ops import Singles
from ...compiler.progress import track
from ...runtime import Program, load_mesh
from ..hosts import Host, Window
from ..linear.quick_fit import QuickFit, wanted_tokens
from ..text.corpus import Article
from .means import training_passages, window_states
from .protocol import Protocol

Controls = dict[str, dict[Window, Program | None]]
"""For each control, what stands in each window. Skipping has no program."""

SAMPLE_PASSAGES = 4
ANY_DRIFT = 1e30
"""A control is scored, so it need not be refused for its drift."""


def fit_controls(
    host: Host, windows: Sequence[Window], training: list[Article] | None, protocol: Protocol
) -> tuple[Controls, dict[str, Any]]:
    """The controls, from one native pass over text that is not scored, and an account of that."""
    count = max(1, (protocol.train_tokens or wanted_tokens(host.width)) // protocol.tokens)
    passages = training_passages(host, training, count, protocol.tokens, protocol.seed)
    fits, samples = dict[Window, QuickFit](), dict[Window, Singles]()
    for batch in track(host.batches(*passages.tokens.shape), "Fitting the controls"):
        for window, (x, update) in window_states(host, passages.tokens[batch], windows).items():
            own = QuickFit.of([(x, update)])
            fits[window] = fits[window] + own if window in fits else own
            samples.setdefault(window, x)
    return compile_controls(fits, samples), {
        "sources": ["training text" if training else "written text"] * len(windows),
        "manifest": passages.articles,
        "tokens": passages.tokens.size,
    }


def compile_controls(
    fits: Mapping[Window, QuickFit], samples: Mapping[Window, Singles]
) -> Controls:
    """The linear control has full rank, so that no choice of its size can flatter a mesh.

    `samples` are passages of each window's input, to calibrate on.
    """
    controls: Controls = {"linear": {}, "mean": {}, "skip": dict.fromkeys(fits)}
    for window, fit in fits.items():
        x = samples[window][:SAMPLE_PASSAGES]
        for name, mesh in {"linear": fit.linear(x.shape[-1]), "mean": fit.mean()}.items():
            placed = replace(mesh, blocks=window)
            compiled = compile_mesh(placed, x, max_drift=ANY_DRIFT, weight_bits=8, operand_bits=16)
            controls[name][window] = load_mesh(compiled.data)
    return controls
