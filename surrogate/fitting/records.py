"""What a fitted mesh records of its model and its text."""

import base64
from dataclasses import replace

import numpy as np

from ...compiler import Mesh
from ...compiler.mesh.placement import PROBE_TOKENS
from ..hosts import Host
from ..hosts.runs import BlockProbe
from ..linear.gram import Floats
from ..linear.window_stats import WindowStats
from ..text.overlap import Seen
from .sizes import default_budget
from .store import Activations
from .texts import Split

MARKS_SHARE = 0.005
"""This share of a budget holds the marks by which an evaluation recognises the fitting text."""


def fingerprint_of(host: Host) -> list[float]:
    """`patching.fingerprint`, through the host, which alone can run a mixed-precision model."""
    return BlockProbe.of(host.numpy(host.start(np.array([PROBE_TOKENS])).embedded)).fingerprint


def recorded(
    mesh: Mesh, host: Host, split: Split, samples: Activations, stats: WindowStats
) -> Mesh:
    """`mesh`, with all that compiling, attaching and honest evaluation need to know."""
    mesh = with_model(with_articles(mesh, split), host, stats.mean_update)
    return replace(mesh, blocks=samples.window, samples=samples.x.read(range(len(samples))))


def with_model(mesh: Mesh, host: Host, mean_update: Floats) -> Mesh:
    mean = base64.b64encode(mean_update.astype("<f4").tobytes()).decode()
    added = {"mean_update": mean, "fingerprint": fingerprint_of(host)}
    return replace(mesh, model=host.name, provenance=mesh.provenance | added)


def with_articles(mesh: Mesh, split: Split) -> Mesh:
    """`mesh`, with the articles of `split` added to those that it has seen."""
    before, seen = mesh.provenance.get("articles", {}), Seen.recorded_in(mesh.provenance)
    drawn = split.drawn_articles("train", "validation")
    new = [article for article in drawn if not article.is_among(seen.articles)]
    room = MARKS_SHARE * (mesh.precision.get("budget") or default_budget(mesh.width))
    articles = {
        name: sorted({*before.get(name, ()), *hashes}) for name, hashes in split.manifests().items()
    }
    added = (seen | Seen.of(new, room)).record() | {"articles": before | articles}
    return replace(mesh, provenance=mesh.provenance | added)
