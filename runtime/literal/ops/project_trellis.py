"""`project_trellis`: `project`, with weights that are decoded from a trellis code."""

from ...format.ir import STRANDS, Operation, to_planes
from ...format.trellis import DECODED_BITS, integers_of
from ..planes import weight_planes
from ..step import Tables
from .project import run

__all__ = ["prepare", "run"]


def prepare(op: Operation, tables: Tables) -> None:
    columns = 16 * STRANDS * op.tables["strands"].shape[1] // op.parameters["half_bits"]
    tables["planes"] = weight_planes(to_planes(integers_of(op, columns), DECODED_BITS))
