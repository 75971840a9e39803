"""What every fit first learns of a window, and the empty mesh that records it."""

import base64
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...compiler import Mesh
from ...compiler.mesh.placement import PROBE_TOKENS
from ..hosts import Host
from ..hosts.runs import BlockProbe
from ..text.overlap import Seen
from .gram import Floats
from .sizes import default_budget
from .store import Activations
from .texts import Split

MARKS_SHARE = 0.005
"""This share of a budget holds the marks by which an evaluation recognises the fitting text."""


@dataclass(frozen=True)
class WindowStats:
    """Sums over passages, for the mean update and the scale. Those of several processes add up."""

    passages: int
    tokens: int
    update: Floats
    first_update: Floats
    log_size: float
    """The sum of log2 of each input's RMS. In logarithms, huge tokens do not decide the scale."""

    @classmethod
    def of(cls, train: Activations) -> "WindowStats":
        parts = (
            cls(
                len(x),
                len(x) * x.shape[1],
                update.sum((0, 1), dtype=np.float64),
                update[:, 0].sum(0, dtype=np.float64),
                _log_size(token_sizes(x)),
            )
            for x, update in train.stream()
        )
        return sum(parts, next(parts))

    def __add__(self, other: "WindowStats") -> "WindowStats":
        return WindowStats(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def mean_update(self) -> Floats:
        return self.update / self.tokens

    @property
    def mean_first_update(self) -> Floats:
        return self.first_update / self.passages

    @property
    def scale(self) -> float:
        """A power of two, about four times the usual size of a channel."""
        return math.ldexp(4, round(self.log_size / self.tokens))

    def mean_mesh(self) -> Mesh:
        """The bias-only mesh."""
        empty = Mesh("bias", {}, self.scale, provenance={"articles": {}})
        return with_weights(empty, "bias", b=self.mean_update / self.scale)


def token_sizes(states: Any) -> Floats:
    """Each token's root mean square."""
    return np.asarray(np.sqrt(np.einsum("...c,...c", states, states) / states.shape[-1]), float)


def _log_size(sizes: Floats) -> float:
    """A token that is all zeros says nothing of the scale, and counts as 1."""
    return float(np.log2(np.maximum(sizes[sizes > 0], 2.0**-40)).sum())


def with_weights(mesh: Mesh, features: str, **weights: Any) -> Mesh:
    """Weights are rounded to float32, which halves the file."""
    rounded = {
        key: np.asarray(w, np.float32).astype(float, order="C") for key, w in weights.items()
    }
    return replace(mesh, features=features, weights=rounded)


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
