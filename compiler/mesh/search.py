"""Chooses the cheapest precision whose drift, on tokens not calibrated on, is within the limit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from ...runtime import ArtifactError, HdccError, Program, load_mesh
from ...runtime.format.artifact import Artifact, encode
from ...runtime.format.ir import MAX_GAIN, Opcode
from .calibration import Affine, Sample
from .definition import Mesh
from .lowering import lower
from .probes import Drift, measure_drift
from .projection import SIDE_BITS, Precision, RowGroup, Widths, quantise

DEFAULT_MAX_DRIFT = 0.05
UNCERTAINTY = 5
"""Other text can drift more than n measured tokens do, by this share over the root of n."""
SAFETY_BYTES = 16_384
INPUT_BITS = (46, 43, 40, 37, 34, 31, 28)
"""Input limits to try, until the loader can prove the program's ranges."""

Choice = dict[str, Precision]


@dataclass(frozen=True)
class Demands:
    """What the caller asks for. `Mesh.precision` supplies the rest, under these keys:

    `max_drift`; `budget`, in bytes; `weight_bits`, by matrix; `on_grid`, if those matrices were
    trained onto their grids; and `gains`, by matrix, the column exponents of those grids.
    """

    max_drift: float = DEFAULT_MAX_DRIFT
    weight_bits: int | None = None
    operand_bits: int | None = None
    budget: float = math.inf
    trained_bits: dict[str, int] = field(default_factory=dict)
    grids: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, mesh: Mesh, max_drift: float | None, weight_bits: int | None, operand_bits: int | None
    ) -> "Demands":
        check_widths(weight_bits, operand_bits)
        carried = mesh.precision
        try:
            limit = float(carried.get("max_drift") or DEFAULT_MAX_DRIFT)
            budget = float(carried.get("budget") or math.inf)
            bits = {name: int(n) for name, n in carried.get("weight_bits", {}).items()}
            gains = {name: carried.get("gains", {}).get(name, ()) for name in bits}
            grids = {name: tuple(map(int, row)) for name, row in gains.items()}
            sound = all(2 <= n <= 16 for n in bits.values()) and all(
                0 <= gain <= MAX_GAIN for grid in grids.values() for gain in grid
            )
        except (AttributeError, TypeError, ValueError, OverflowError):
            sound = False
        if not sound:
            raise HdccError("the mesh's precision is malformed: see docs/guide/meshes.md")
        # The budget belongs to the precision that the mesh was trained for.
        if weight_bits or operand_bits or max_drift is not None:
            budget = math.inf
        max_drift = limit if max_drift is None else max_drift
        if not 0 < max_drift < math.inf:
            raise HdccError(f"--max-drift must be a number above zero, not {max_drift}")
        kept = {name: n for name, n in bits.items() if weight_bits in (None, n)}
        grids = {name: grids[name] for name in kept if carried.get("on_grid")}
        return cls(max_drift, weight_bits, operand_bits, budget, kept, grids)


def check_widths(weight_bits: int | None, operand_bits: int | None) -> None:
    if weight_bits is not None and weight_bits not in range(2, 17):
        raise HdccError(f"--weight-bits is 2 to 16, not {weight_bits}")
    if operand_bits not in (None, 8, 16):
        raise HdccError(f"--operand-bits is 8 or 16, not {operand_bits}")


def _options(affine: Affine, demands: Demands) -> list[Precision]:
    """Cheapest first; the last is the most exact."""
    rows, columns = affine.weight.shape
    grid = demands.grids.get(affine.name)
    if grid is not None and len(grid := grid or (0,) * columns) != columns:
        raise HdccError(f"the mesh's precision has {len(grid)} gains for {columns} columns")
    trained = demands.trained_bits.get(affine.name)
    side = Widths(demands.weight_bits or 16, demands.operand_bits or 16)
    bulk = Widths(demands.weight_bits or trained or 8, demands.operand_bits or 8)
    widest = Precision(side, side, grid_gains=grid if side.weights == trained else None)
    wide_activations = Precision(Widths(bulk.weights, side.activations), side, grid_gains=grid)
    if affine.seen is None:
        return [wide_activations if trained else widest]

    outliers = [n for n in (0, 4, 16, 64) if n <= columns // 4]
    wide_rows = [
        n for n in (0, 4, 16) if not n or (affine.influence is not None and n <= rows // 4)
    ]
    escape = demands.operand_bits is None
    options = [Precision(bulk, side, n, m, escape, grid) for n, m in product(outliers, wide_rows)]
    if bulk.weights < 8 or trained:
        options.append(wide_activations)
    if demands.weight_bits and not demands.operand_bits:
        options.append(Precision(side, side, outliers[-1], wide_rows[-1], grid_gains=grid))
    options = sorted(dict.fromkeys([*options, widest]), key=lambda option: _cost(affine, option))
    return options


def _cost(affine: Affine, precision: Precision) -> float:
    """Time for a token, in 8-bit multiply-adds, plus a little for each byte of weights."""

    def term(rows: int, columns: int, widths: Widths, passes: int) -> float:
        each = (1 if max(widths.weights, widths.activations) <= 8 else 2.4) + widths.weights / 16
        return (
            2048 + 16 * columns + passes * math.ceil(rows / 16) * 16 * (each * max(columns, 8) + 12)
        )

    rows, columns = affine.weight.shape
    passes = math.ceil(SIDE_BITS / precision.side.weights)
    cost = term(rows, columns, precision.bulk, 1)
    if precision.outliers:
        cost += term(rows, precision.outliers, precision.side, passes)
    if precision.wide_rows:
        cost += term(precision.wide_rows, columns, precision.side, passes) + precision.wide_rows
    return cost


class PrecisionSearch:
    def __init__(self, mesh: Mesh, sample: Sample, demands: Demands) -> None:
        self._mesh, self._sample, self._demands = mesh, sample, demands
        self._options = {name: _options(a, demands) for name, a in sample.affines.items()}
        self._quantised: dict[tuple[str, Precision], list[RowGroup]] = {}

    def choose(self, record_size: int) -> tuple[Choice, Program, Drift]:
        demands = self._demands
        safe = demands.max_drift / (1 + UNCERTAINTY / math.sqrt(self._sample.measured.sum()))
        best: tuple[Choice, Program, Drift] | None = None
        least, most_bytes, least_share = math.inf, demands.budget - record_size, 0.0
        for choice in self._candidates():
            program = self._build(choice)
            if len(program.data) > most_bytes or share_at_8_bits(program) < least_share:
                continue
            drift = measure_drift(program, self._sample)
            least = min(least, drift.worst)
            if best is None and drift.worst <= demands.max_drift:
                # The limit is met. A later choice may be a little larger, if it drifts much less.
                size = len(program.data)
                most_bytes = min(most_bytes, size + max(SAFETY_BYTES, size // 50))
                least_share = share_at_8_bits(program) - 0.1
            elif best is None or drift.worst > max(safe, 0.8 * best[2].worst):
                continue
            best = choice, program, drift
            if drift.worst <= safe:
                break
        if best is None:
            raise HdccError(self._explain(least))
        return best

    def _explain(self, least: float) -> str:
        demands = self._demands
        if least == math.inf and demands.budget < math.inf:
            return f"no precision fits the mesh's budget of {demands.budget:,.0f} bytes"
        if demands.weight_bits or demands.operand_bits:
            way, advice = "with the forced widths", "give more bits, or raise --max-drift"
        elif demands.budget < math.inf:
            way, advice = "within the mesh's budget", "give --max-drift, which lifts the budget"
        else:
            way, advice = "even at 16 bits", "check the scale s, or raise --max-drift"
        return (
            f"the least drift {way} is {least:.3g}, on {self._sample.description}; "
            f"the limit is {demands.max_drift:g}: {advice}"
        )

    def _candidates(self) -> Iterator[Choice]:
        """Cheapest first. Each map's error is measured alone; together their squares add."""
        cheapest = {name: options[0] for name, options in self._options.items()}
        yield cheapest
        if all(len(options) == 1 for options in self._options.values()):
            return
        exact = dict.fromkeys(self._options, Precision(Widths(16, 16)))
        front: list[tuple[float, float, Choice]] = [(0, 0, {})]
        for name, options in self._options.items():
            alone = [
                measure_drift(self._build(exact | {name: option}), self._sample).worst ** 2
                for option in options
            ]
            costs = [_cost(self._sample.affines[name], option) for option in options]
            joined = [
                (cost + more, error + added, choice | {name: option})
                for cost, error, choice in front
                for more, added, option in zip(costs, alone, options, strict=True)
            ]
            front = []
            for entry in sorted(joined, key=lambda entry: entry[:2]):
                if not front or entry[1] < 0.97 * front[-1][1]:
                    front.append(entry)
        hopeful = [entry for entry in front if entry[1] <= (1.2 * self._demands.max_drift) ** 2]
        yield from (choice for _, _, choice in hopeful or front[-1:] if choice != cheapest)

    def _build(self, choice: Choice) -> Program:
        mesh = self._mesh
        gptq = not mesh.precision.get("on_grid")  # GPTQ adds to the drift of such a mesh.
        for key in choice.items() - self._quantised.keys():
            self._quantised[key] = quantise(
                self._sample.affines[key[0]], replace(key[1], gptq=gptq)
            )
        operations = lower(mesh, {key[0]: self._quantised[key] for key in choice.items()})
        for input_bits in INPUT_BITS:
            try:
                return load_mesh(
                    encode(Artifact(operations, mesh.exponent, input_bits, mesh.model, mesh.blocks))
                )
            except ArtifactError as error:
                refusal = error
        raise HdccError(f"the mesh does not fit the integer arithmetic: {refusal}")


def share_at_8_bits(program: Program) -> float:
    """The share of the program's multiply-adds that have 8-bit activations."""
    operations, work = program.artifact.operations, {8: 0, 16: 0}
    for op in operations:
        if op.code is Opcode.PROJECT:
            activations = operations[op.arguments[0]]
            work[activations.parameters["bits"]] += op.width * activations.width
    return work[8] / max(1, work[8] + work[16])


def describe(choice: Choice) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "weight_bits": precision.bulk.weights,
            "operand_bits": precision.bulk.activations,
            "outlier_columns": precision.outliers,
            "wide_rows": precision.wide_rows,
        }
        for name, precision in choice.items()
    }
