"""The checks that every compile runs before its artifact may be saved."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime import HdccError, Program
from ...runtime.format.ir import FRACTION_BITS
from ...runtime.rows import Rows
from ...runtime.verify.differences import Verifier
from .calibration import Sample
from .definition import Mesh
from .floating import FloatProgram, Floats

PROBE_TOKENS = 32
EXPECT_TOLERANCE = 0.005
"""As a share of the update. It allows for float32, and not for another reading of the formula."""


@dataclass(frozen=True)
class Drift:
    overall: float
    without_first: float

    @property
    def worst(self) -> float:
        return max(self.overall, self.without_first)


def drift_between(
    found: Floats, update: Floats, measured: NDArray[np.bool_] | None = None
) -> Drift:
    """|found - update| / |update| over [sequences, tokens, width], or its `measured` tokens."""
    errors, sizes = (np.einsum("stc,stc->st", v, v) for v in (found - update, update))
    if measured is not None:
        errors, sizes = errors * measured, sizes * measured

    def ratio(first: int) -> float:
        error, size = errors[:, first:].sum(), sizes[:, first:].sum()
        return math.sqrt(error / size) if size else math.inf if error else 0.0

    return Drift(ratio(0), ratio(1))


def measure_drift(program: Program, sample: Sample) -> Drift:
    update = program.q24(sample.u)
    update -= sample.u
    return drift_between(update * 2.0**-FRACTION_BITS, sample.update, sample.measured)


def probe(program: Program, sample: Sample) -> dict[str, Any]:
    """Reload the bytes, and check that the engines agree and that no token sees the future."""
    x = sample.x[0, :PROBE_TOKENS]
    verifier = Verifier(program.data, [program.isa])
    if difference := verifier.check(x):
        raise HdccError(f"the engines disagree, which is a fault in hdcc: {difference}")
    fast, half = verifier.fast[0], (len(x) + 1) // 2
    stream = fast.stream()
    one_by_one = np.concatenate([stream(x[i : i + 1]) for i in range(half)])
    for future in (x[half:], -x[half:] / 2):
        if fast(np.concatenate([x[:half], future]))[:half].tobytes() != one_by_one.tobytes():
            raise HdccError("an output depends on later tokens, which is a fault in hdcc")
    return {"engines_agree_on_tokens": len(x), "causal_on_tokens": half}


def check_expected(mesh: Mesh, x: Rows, expected: Rows) -> float:
    """Compare the floating mesh with the outputs of the user's own code; return the mismatch."""
    floating, given = FloatProgram(mesh), expected.astype(np.float64)
    update = np.stack([floating(sequence) for sequence in x]).astype(np.float64) - x
    mismatch = drift_between(given - x, update).worst
    epsilon = {"float16": 2.0**-11, "bfloat16": 2.0**-8}.get(expected.dtype.name, 2.0**-24)
    rounding = drift_between(update + epsilon * given, update).worst
    if not mismatch <= EXPECT_TOLERANCE + rounding:
        errors = np.linalg.norm(given - x - update, axis=2)
        allowed = EXPECT_TOLERANCE * np.linalg.norm(update, axis=2)
        allowed += epsilon * np.linalg.norm(given, axis=2)
        sequence, token = np.argwhere(~(errors <= allowed))[0]
        raise HdccError(
            f"the expected outputs differ from the floating mesh by {mismatch:.3g} of the update, "
            f"first at sequence {sequence}, token {token}: "
            "compare your code with docs/guide/meshes.md"
        )
    return mismatch
