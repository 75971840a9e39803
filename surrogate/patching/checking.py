"""Checking on a few tokens that the model which runs is the one that was measured.

No list of model families can be complete, so hdcc checks the result. The reference is the model
with its blocks still in place, whose states are exchanged for the mesh's as they leave a window.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ...compiler.mesh.placement import PROBE_TOKENS
from ..hosts import framework_of
from ..hosts.refusals import refusing
from ..hosts.runs import ProbeDone, Run, unsupported
from ..hosts.structure import Tap, Values
from .manifest import LogitSample

SAMPLE_COLUMNS = 32
TOLERANCE = 0.005
"""How far a position's logits may differ in float32, as a share of their spread."""
HALF_TOLERANCE, HALF_TOLERANCE_ELSEWHERE = 0.05, 0.15
"""The same for 16-bit types: in one model, and in another copy, device or host. Rounding to
bfloat16 alone moves the logits of small trained models by 2 to 4%."""


def sample_logits(model: Any, tokens: list[int]) -> LogitSample:
    logits = framework_of(model).trial(model, [tokens], {}, cached=False, padded=False)
    some = logits[:, :: max(1, logits.shape[1] // SAMPLE_COLUMNS)][:, :SAMPLE_COLUMNS]
    return LogitSample(tokens, some.astype(np.float32), logits.itemsize <= 2)


def difference_from(sample: LogitSample, model: Any) -> float:
    """The median gap between `model`'s logits and the sample, or 0 if rounding explains it."""
    other = sample_logits(model, sample.tokens)
    gap = float(np.median(_gaps(sample.logits, other.logits)))
    return gap * (gap > (HALF_TOLERANCE_ELSEWHERE if sample.half or other.half else TOLERANCE))


def ordinary_tokens(model: Any, count: int) -> list[int]:
    """The lowest ids are often untrained, and a model magnifies rounding errors on those."""
    vocabulary = framework_of(model).setting(model, "vocab_size") or max(PROBE_TOKENS)
    return [(1000 + 37 * index) % vocabulary for index in range(count)]


@contextmanager
def checking_swap(model: Any, runs: Sequence[Run]) -> Iterator[None]:
    """Refuse the model unless it equals the reference once the `with` block has swapped it."""
    trial, tokens = (
        partial(framework_of(model).trial, model, padded=True),
        ordinary_tokens(model, 3),
    )
    prompt, step = tokens[:2], tokens[2:]
    with refusing(lambda cause: unsupported(model, f"the model fails with a cache ({cause})")):
        expected = trial([prompt, step], _taps(model, runs, in_place=False), cached=True)
    with refusing(lambda cause: unsupported(model, f"the model fails without them ({cause})")):
        yield
        taps = _taps(model, runs, in_place=True)
        if runs:
            taps[runs[-1].last] = partial(_ending, taps[runs[-1].last])
        with suppress(ProbeDone):
            trial([prompt], taps, cached=False)
        found = trial([prompt, step], _taps(model, runs, in_place=True), cached=True)
    gap = _gaps(expected, found)[1:].max()  # The first position magnifies rounding the most.
    if gap > (HALF_TOLERANCE if found.itemsize <= 2 else TOLERANCE):
        raise unsupported(model, f"the logits then differ from the reference by {gap:.1%}")


def _gaps(expected: Values, found: Values) -> NDArray[np.float64]:
    """At each position, from 0 to 2. A shift that all logits share changes no probability."""
    both = np.stack([expected.astype(np.float64), found.astype(np.float64)])
    finite = np.isfinite(both)
    both[~finite] = 0
    both -= both.mean(-1, keepdims=True)
    spread = np.maximum(np.linalg.norm(both, axis=-1).max(0), np.finfo(float).tiny)
    gaps = np.linalg.norm(both[0] - both[1], axis=-1) / spread
    return np.where((finite[0] == finite[1]).all(-1), gaps, 1.0)


def _ending(tap: Tap, x: Values, y: Values, padding: int) -> NoReturn:
    """Runs the tap and ends the pass, since without a cache only the meshes need checking."""
    tap(x, y, padding)
    raise ProbeDone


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
