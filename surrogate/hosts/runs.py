"""What a host's model shows of its blocks, and runs of neighbouring windows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...compiler import FloatProgram
from ...compiler.mesh.placement import Placement, fingerprint_from
from ...runtime import Chain
from ...runtime.errors import HdccError


class BlockProbe(NamedTuple):
    """What the first block showed when `PROBE_TOKENS` went through it."""

    width: int
    fingerprint: list[float]
    extras: int | None = None
    """How many items follow the hidden state in a block's result, if that is a tuple."""

    @classmethod
    def of(cls, states: NDArray[np.float32], extras: int | None = None) -> "BlockProbe":
        return cls(states.shape[-1], fingerprint_from(states), extras)


class ProbeDone(Exception):
    """Ends a forward pass once it has shown what was wanted."""


def unsupported(model: Any, reason: str) -> HdccError:
    name = getattr(model, "model_type", type(model).__name__)
    return HdccError(f"a mesh cannot stand in for the blocks of {name}: {reason}")


@dataclass(frozen=True, eq=False)
class Run:
    """Adjacent windows that execute as one call, in the place of their first block."""

    windows: tuple[Placement, ...]
    first: int
    last: int
    program: Any
    key: str
    """Tells this run's state in a cache from another's."""
    idle: list[Any] = field(default_factory=list)
    """Prepared one-token calls that no thread is using."""

    def __deepcopy__(self, memo: object) -> "Run":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.windows, self.first, self.last, self.program, self.key)

    def __str__(self) -> str:
        return f"blocks {self.first}-{self.last}"

    def gradient_error(self) -> HdccError:
        kind = "floating" if isinstance(self.program, FloatProgram) else "compiled"
        return HdccError(
            f"no gradient passes through the {kind} mesh at {self}: "
            f"train only what comes after block {self.last}, or train before attaching"
        )

    def tracing_error(self, tools: str) -> HdccError:
        return HdccError(f"the mesh at {self} cannot run inside {tools}")

    def cache_error(self) -> HdccError:
        return HdccError(
            f"this cache was filled by a model without the same mesh at {self}: start a new one"
        )


def runs(windows: Sequence[Placement]) -> list[Run]:
    """Windows in order, with each stretch of adjacent compiled meshes joined into one chain."""
    groups: list[list[Placement]] = []
    for window in windows:
        before = groups[-1][-1] if groups else None
        if before and before.last + 1 == window.first and _compiled(before) and _compiled(window):
            groups[-1].append(window)
        else:
            groups.append([window])
    return [
        Run(
            tuple(group),
            group[0].first,
            group[-1].last,
            Chain([w.program for w in group]) if len(group) > 1 else group[0].program,
            " ".join(f"{w.first}-{w.last}:{w.program and w.program.digest}" for w in group),
        )
        for group in groups
    ]


def _compiled(window: Placement) -> bool:
    return window.program is not None and not isinstance(window.program, FloatProgram)
