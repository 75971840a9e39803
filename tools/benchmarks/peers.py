"""hdcc beside its peers, on the same mesh and rows, in the same run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...compiler import Compiled, FloatProgram, Mesh, compile_mesh
from ...compiler.mesh.features import CLASSIC
from ...compiler.mesh.probes import drift_between
from ...runtime import BoundCall, Program, load
from ...runtime.rows import Rows
from ..cli.timing import interleave
from .ceiling import ceiling_calls
from .onnx_peer import onnx_call
from .shapes import aligned, lengthened
from .torch_peer import torch_call

TOKENS = (1, 64, 512)
STREAMED_TOKENS = 32

Maker = Callable[[Mesh, Rows], Callable[[], Rows]]

PEERS: dict[str, Maker] = {
    "onnx int8": partial(onnx_call, int8=True),
    "onnx fp32": partial(onnx_call, int8=False),
    "torch bf16": torch_call,
}
AVX2_PEERS: dict[str, Maker] = {"torch int8": partial(torch_call, int8=True)}


@dataclass(frozen=True)
class Case:
    name: str
    mesh: Mesh
    inputs: Rows
    """[sequences, tokens, width]. The last sequence is timed; hdcc calibrates on the others."""
    tuned_on: bool = False


def hdcc_call(program: Program, x: Rows) -> Callable[[], Rows]:
    return BoundCall(program.stream() if len(x) == 1 else program, x, aligned(x))


def _drift(mesh: Mesh, call: Callable[[], Rows], x: Rows, passage: Rows) -> float:
    """Of a fresh call. One that streams is fed the passage a token at a time, through `x`."""
    if len(x) == 1:
        given, outputs = passage[:STREAMED_TOKENS], []
        for row in given:
            x[0] = row
            outputs.append(call()[0].copy())
        y = np.stack(outputs)
    else:
        given, y = x, call()
    update = FloatProgram(mesh)(given).astype(np.float64) - given
    return drift_between((y.astype(np.float64) - given)[None], update[None]).worst


def wide(case: Case) -> Compiled:
    return compile_mesh(replace(case.mesh, precision={}))


def seven_bits(case: Case) -> Compiled:
    return compile_mesh(case.mesh, case.inputs[:-1], weight_bits=7)


def compare(
    case: Case, peers: dict[str, Maker], rounds: int, **variants: Callable[[Case], Compiled]
) -> Iterator[dict[str, Any]]:
    """`variants` are other ways to compile the mesh, timed beside the default."""
    programs = {"hdcc": load(compile_mesh(case.mesh, case.inputs[:-1]).data)}
    programs |= {f"hdcc {name}": load(make(case).data) for name, make in variants.items()}
    for tokens in TOKENS:
        x = lengthened(case.inputs[-1], tokens)
        calls = {name: hdcc_call(program, x) for name, program in programs.items()}
        plain = programs["hdcc"].stream() if tokens == 1 else programs["hdcc"]
        calls["hdcc plain"] = partial(plain, x)
        calls |= {name: make(case.mesh, x) for name, make in peers.items()}
        drifts = {name: _drift(case.mesh, call, x, case.inputs[-1]) for name, call in calls.items()}
        limits = ceiling_calls(programs["hdcc"], tokens)
        seconds = interleave({**calls, **limits}, rounds)
        limit = max(limits, key=seconds.__getitem__)
        fastest = min(seconds[name] for name in peers)
        yield {
            "case": case.name,
            "tuned_on": case.tuned_on,
            "fitted": case.mesh.features not in CLASSIC,
            "tokens": tokens,
            "microseconds": {name: seconds[name] * 1e6 for name in calls},
            "drift": drifts,
            "ratio": fastest / seconds["hdcc"],
            "plain_ratio": fastest / seconds["hdcc plain"],
            "best_possible_ratio": fastest / seconds[limit],
            "limit": limit,
            "share_of_limit": seconds[limit] / seconds["hdcc"],
        }
