"""The published training-free replacements, from their papers' descriptions."""

from itertools import starmap

from ...runtime.errors import HdccError
from ..evaluation import Replacement
from ..hosts import Host, Window
from ..hosts.arrays import Tokens
from ..text.passages import Passages
from .mix import Mix
from .moments import Moments, ridge_solve
from .store import Activations, Store

RIDGE = 1e-6


def ghosted_moments(train: Activations) -> Moments:
    """Of `x` beside `y - x`."""
    return Moments.merge(Moments.of(x, update) for x, update in train.stream())


def ghosted_layers(host: Host, window: Window, moments: Moments) -> Replacement:
    """Ghosted Layers (arXiv 2605.15491): `x + xM`, by least squares."""
    matrix = host.array(ridge_solve(moments.gram, host.width, RIDGE).T)
    return Replacement(window, lambda x: x + x @ matrix)


def replace_me_moments(store: Store, passages: Passages | Mix, window: Window) -> Moments:
    """Of `m`, what the MLP of the block before the window added, beside `y - x + m`."""
    host, (first, last) = store.host, window
    if first == 0:
        raise HdccError("ReplaceMe needs a block before the window")
    edges = store.boundaries(passages, [first - 1, first, last + 1])

    def moments(sheet: int, tokens: Tokens) -> Moments:
        before, x, y = (edge.sheet(sheet) for edge in edges.values())
        run = host.start(tokens)
        mlp = host.numpy(run.run_with_mlp(host.array(before), first - 1, first)[1])
        return Moments.of(mlp, y - x + mlp)

    return Moments.merge(starmap(moments, enumerate(edges[first].passages.sheets)))


def replace_me(host: Host, window: Window, moments: Moments) -> Replacement:
    """ReplaceMe (arXiv 2505.02819): `x - m + mT`, by least squares."""
    matrix = host.array(ridge_solve(moments.gram, host.width, RIDGE).T)
    return Replacement(window, lambda x, mlp: x - mlp + mlp @ matrix, wants_mlp=True)
