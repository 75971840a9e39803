"""The quick fits of a window: its mean update, and linear meshes of any rank."""

from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

from ...compiler import Mesh
from .gram import Gram
from .reduced_rank import Regression, regression_gram
from .window_stats import Chunks, WindowStats


def wanted_tokens(width: int) -> int:
    """Enough training text for a regression between two sets of `width` channels."""
    return max(1 << 14, 16 * width)


@dataclass(frozen=True)
class QuickFit:
    """The sums that the fits need. Those of several parts of a text add up."""

    stats: WindowStats
    gram: Gram

    @classmethod
    def of(cls, chunks: Chunks) -> "QuickFit":
        return reduce(add, (cls(WindowStats.of([one]), regression_gram([one])) for one in chunks))

    def __add__(self, other: "QuickFit") -> "QuickFit":
        return QuickFit(self.stats + other.stats, self.gram + other.gram)

    def mean(self) -> Mesh:
        return self.stats.mean_mesh()

    def linear(self, rank: int) -> Mesh:
        """Reduced-rank regression, with a bias for the first token."""
        return self._regression.mesh(self.mean(), self.stats, rank)

    @cached_property
    def _regression(self) -> Regression:
        return Regression.solve(self.gram)
