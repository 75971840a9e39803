"""Checking on a few tokens that the model which runs is the one that was measured.

No list of model families can be complete, so hdcc checks the result. The reference is the model
with its blocks still in place, whose states are exchanged for the mesh's as they leave a window.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..hosts import framework_of
from ..hosts.refusals import refusing
from .windows import Run, unsupported

Values = NDArray[Any]
"""States or logits, [tokens, width], in the model's own type."""
Tap = Callable[[Values, Values, int], Values | None]
"""Gets a block's input and output, and how many of their first rows are padding. It may return
another output."""

PROMPT, NEXT = [10, 11], [12]
SAMPLE = [3 + 7 * index % 11 for index in range(16)]
"""Long enough for a wrong setting of the positions to show. Any vocabulary has these tokens."""
SAMPLE_COLUMNS = 16
TOLERANCE, HALF_TOLERANCE = 0.005, 0.05
"""How far two devices or hosts may round apart, as a share of the logits' size."""


@contextmanager
def checking_swap(model: Any, runs: Sequence[Run]) -> Iterator[None]:
    """Refuse the model unless it equals the reference once the `with` block has swapped it."""
    trial = partial(framework_of(model).trial, model, padded=True)
    with refusing(lambda cause: unsupported(model, f"the model fails with a cache ({cause})")):
        expected = trial([PROMPT, NEXT], _taps(model, runs, in_place=False), cached=True)
    with refusing(lambda cause: unsupported(model, f"the model fails without them ({cause})")):
        yield
        trial([PROMPT], _taps(model, runs, in_place=True), cached=False)
        found = trial([PROMPT, NEXT], _taps(model, runs, in_place=True), cached=True)
    if gap := difference(expected, found):
        raise unsupported(model, f"the logits then differ from the reference by {gap}")


def sample_of(model: Any, tokens: int = len(SAMPLE)) -> Values:
    """Some of the model's logits for the first tokens of `SAMPLE`."""
    logits = framework_of(model).trial(model, [SAMPLE[:tokens]], {}, cached=False, padded=False)
    return logits[:, :: max(1, logits.shape[1] // SAMPLE_COLUMNS)][:, :SAMPLE_COLUMNS]


def difference(expected: Values, found: Values) -> str | None:
    """How much two sets of logits differ, in words. None if rounding can explain it."""
    if expected.shape != found.shape:
        return "their number"
    tolerance = HALF_TOLERANCE if min(expected.itemsize, found.itemsize) <= 2 else TOLERANCE
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(found)):
        return "values that are not finite"
    size, gap = np.linalg.norm(expected[finite]), np.linalg.norm(expected[finite] - found[finite])
    return None if gap <= tolerance * size else f"{gap / max(size, gap):.1%}"


def _taps(model: Any, runs: Sequence[Run], in_place: bool) -> dict[int, Tap]:
    taps: dict[int, Tap] = {}
    for run in runs:
        reference = _Reference(model, run, in_place)
        for index in (run.first, run.last):
            taps[index] = partial(reference.after, index)
    return taps


class _Reference:
    """One run of meshes, called in the plainest way.

    With the run `in_place`, its output must have these very bits. Otherwise they replace the
    output of the native blocks.
    """

    def __init__(self, model: Any, run: Run, in_place: bool) -> None:
        self.model, self.run, self.in_place = model, run, in_place
        self.stream = run.program and run.program.stream()

    def after(self, index: int, x: Values, y: Values, padding: int) -> Values | None:
        if index == self.run.first:
            self.output = x.copy()
            if self.run.program is not None:
                self.output[padding:] = self.stream(x[padding:].astype(np.float32))
        if index != self.run.last:
            return None
        if not self.in_place:
            return self.output
        if y[padding:].tobytes() != self.output[padding:].tobytes():
            reason = f"what leaves {self.run} is not the mesh's output, as when a mask is misread"
            raise unsupported(self.model, reason)
        return None
