"""A published training-free replacement for blocks, from its paper's description."""

from ...compiler.mesh.regression import ridge_solve
from ..evaluation import Replacement
from ..hosts import Host, Window
from ..linear.gram import Gram, partitioned
from .store import Activations

RIDGE = 1e-6


def ghosted_gram(train: Activations) -> Gram:
    """The Gram matrix of `x` and `y - x`, side by side."""
    return Gram.merge(Gram.of(x, update) for x, update in train.stream())


def ghosted_layers(host: Host, window: Window, gram: Gram) -> Replacement:
    """Ghosted Layers (arXiv 2605.15491): `x + xM`, by least squares."""
    matrix = host.array(ridge_solve(*partitioned(gram.matrix, host.width), RIDGE))
    return Replacement(window, lambda x: x + x @ matrix)
