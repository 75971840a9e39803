"""What a compression is asked for, and the amounts of work that follow from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ...runtime.errors import HdccError
from ..fitting import Recipe, Source, Training
from ..fitting.sizes import default_budget
from ..fitting.texts import VALIDATION_TOKENS
from ..hosts import Host, Window
from ..linear.quick_fit import wanted_tokens

SETS_TRIED = 16


@dataclass(frozen=True)
class Request:
    """Exactly one of `replace`, `max_kl` and `blocks` says what to replace."""

    replace: int | None = None
    max_kl: float | None = None
    blocks: Sequence[Window] = ()
    effort: float = 1.0
    budget: int | None = None
    """Compiled bytes for each replaced block. None: one square bfloat16 matrix."""
    max_runs: int | None = None
    """The most separate stretches of replaced blocks."""
    passages: int | None = None
    """The most passages to train on. By default, the effort decides."""

    def __post_init__(self) -> None:
        if [self.replace is not None, self.max_kl is not None, bool(self.blocks)].count(True) != 1:
            raise HdccError("say what to replace with one of --replace N, --max-kl X and --blocks")
        if self.max_kl is not None and not 0 < self.max_kl < math.inf:
            raise HdccError(f"--max-kl must be a number above zero, not {self.max_kl}")
        for name in ("replace", "budget", "max_runs", "passages"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise HdccError(f"--{name.replace('_', '-')} is a count from 1, not {value}")
        for before, after in pairwise(sorted(self.blocks)):
            if after[0] <= before[1]:
                raise HdccError("blocks {}-{} and {}-{} overlap".format(*before, *after))
        if self.blocks and self.max_runs:
            raise HdccError("--max-runs limits a search, and with --blocks there is none")
        Recipe(effort=self.effort)

    def check(self, host: Host) -> None:
        if (self.replace or 0) > host.depth:
            raise HdccError(f"cannot replace {self.replace} blocks: {host.name} has {host.depth}")
        for window in self.blocks:
            host.check_window(window)
        self.least_recipe(host.width).check(host, (0, 0))

    def least_recipe(self, width: int) -> Recipe:
        """The recipe of the shortest window, which has the smallest budget."""
        return self.recipe(width, min((last - first + 1 for first, last in self.blocks), default=1))

    def recipe(self, width: int, blocks: int) -> Recipe:
        """The recipe for a window of so many blocks. Training on output KL waits until all are
        fitted.
        """
        budget = blocks * (self.budget or default_budget(width))
        return Recipe(budget=budget, effort=self.effort, steps=0)

    @property
    def tuning(self) -> Training:
        return Recipe(effort=self.effort).training_for(True)


@dataclass(frozen=True)
class Amounts:
    """Amounts of text, counted in passages of the shortest length, and of search."""

    train: int
    validation: int
    scanned: int
    """How many of the training passages the selection's quick fits see."""
    compared: int
    """How many of the validation passages the selection scores."""
    sets: int
    """Sets of windows to score for each block added."""
    written: int
    """How many of the training and validation passages the model writes."""
    replies: bool
    """Whether the model has a chat template, so that an evaluation also has it write replies."""

    @classmethod
    def of(cls, request: Request, source: Source, host: Host, tokens: int) -> "Amounts":
        def passages(count: float) -> int:
            return max(4, math.ceil(count / tokens))

        # A comparison's noise falls with the root of its size, so it shrinks less than training.
        root = math.sqrt(request.effort)
        scanned = passages(max(wanted_tokens(host.width) * min(1, root), 12 * host.width))
        wanted = Recipe(effort=request.effort).wanted_tokens()
        train = request.passages or max(scanned, source.passages_for(host, wanted, tokens))
        validation = passages(VALIDATION_TOKENS * max(root, 0.5))
        compared = passages(VALIDATION_TOKENS * max(root, 0.25) * 0.75)
        sets = max(4, round(SETS_TRIED * root))
        validation, scanned, compared = (min(n, train) for n in (validation, scanned, compared))
        written = round(source.blend * train) if source.articles else train + validation
        return cls(train, validation, scanned, compared, sets, written, bool(host.template))
