"""The published training-free replacements, from their papers' descriptions."""

from dataclasses import dataclass

from ..evaluation import Replacement
from ..hosts import Host, Window
from ..passages import Passages
from ..progress import track
from .moments import Moments, ridge_solve

GHOSTED_RIDGE = 1e-6


@dataclass(frozen=True)
class ControlMoments:
    ghosted: Moments
    """Of `x` and `y - x`."""
    replace_me: Moments
    """Of `m`, what the MLP before the window added, and `y - x + m`."""

    def __add__(self, other: "ControlMoments") -> "ControlMoments":
        return ControlMoments(self.ghosted + other.ghosted, self.replace_me + other.replace_me)


def control_moments(host: Host, passages: Passages, window: Window) -> ControlMoments:
    total = None
    for batch in track(host.batches(*passages.tokens.shape), "Fitting the controls"):
        captured = host.start(passages.tokens[batch]).capture(window, mlp=True)
        x, y, mlp = map(host.numpy, (captured.x, captured.y, captured.mlp))
        part = ControlMoments(Moments.of(x, y - x), Moments.of(mlp, y - x + mlp))
        total = part if total is None else total + part
    assert total is not None
    return total


def ghosted_layers(host: Host, window: Window, moments: Moments) -> Replacement:
    """Ghosted Layers (arXiv 2605.15491): `x + xM`, by least squares on `x` and `y - x`."""
    matrix = host.array(ridge_solve(moments.gram, host.width, GHOSTED_RIDGE).T)
    return Replacement(window, lambda x: x + x @ matrix)


def replace_me(host: Host, window: Window, moments: Moments) -> Replacement:
    """ReplaceMe (arXiv 2505.02819): `x - m + mT`, by least squares on `m` and `y - x + m`."""
    matrix = host.array(ridge_solve(moments.gram, host.width, GHOSTED_RIDGE).T)
    return Replacement(window, lambda x, mlp: x - mlp + mlp @ matrix, wants_mlp=True)
