"""A mesh's speed in hdcc, ONNX Runtime and torch: the same mesh and rows, in the same run."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from ...compiler import FloatProgram, Mesh, compile_mesh, read_mesh
from ...compiler.mesh.probes import drift_between
from ...runtime import BoundCall, Program, load
from ...runtime.rows import Rows
from ..cli.timing import interleave
from . import shapes
from .onnx_peer import onnx_call
from .run import Figures, Parts, Run
from .torch_peer import torch_call

Call = Callable[[], Rows]
Peers = dict[str, Callable[[Mesh, Rows], Call]]

PEERS: Peers = {
    "ONNX int8": partial(onnx_call, int8=True),
    "ONNX fp32": partial(onnx_call, int8=False),
    "torch bf16": torch_call,
}
AVX2_PEERS: Peers = {"torch int8": partial(torch_call, int8=True)}
"""ONNX Runtime cannot be held to an instruction set."""
HELD_TO_AVX2 = {
    "HDCC_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
TUNED_SHAPES = [
    (576, "causal", 64),
    (2048, "multiscale", 256),
    (5120, "causal", 64),
    (5120, "causal", 128),
    (5120, "linear", 1024),
]
OTHER_SHAPES = [
    (768, "multiscale", 64),
    (960, "causal", 96),
    (1536, "linear", 200),
    (3584, "causal", 160),
    (4096, "linear", 768),
]
TOKENS = 1, 64, 512
STREAMED_TOKENS = 32
ROUNDS = 9


class Case(NamedTuple):
    name: str
    mesh: Mesh
    inputs: Rows
    """[sequences, tokens, width]. The last sequence is timed; hdcc calibrates on the others."""


def parts(run: Run) -> Parts:
    if run.quick:
        return {"tiny": lambda: compare(_random_cases([(48, "causal", 16)]), PEERS, rounds=1)}
    return {
        "fitted": lambda: compare(_fitted_cases(), PEERS),
        "tuned": lambda: compare(_random_cases(TUNED_SHAPES), PEERS),
        "other": lambda: compare(_random_cases(OTHER_SHAPES), PEERS),
        "drawn": lambda: compare(_random_cases(shapes.drawn_shapes(12, seed=1)), PEERS),
        "avx2": partial(_held_to_avx2, 8),
        "avx2-7-bit": partial(_held_to_avx2, 7),
    }


def compare(
    cases: Iterable[Case], peers: Peers, rounds: int = ROUNDS, weight_bits: int | None = None
) -> Figures:
    rows = []
    for name, mesh, inputs in cases:
        program = load(compile_mesh(mesh, inputs[:-1], weight_bits=weight_bits).data)
        for tokens in TOKENS:
            x = shapes.lengthened(inputs[-1], tokens)
            calls = {peer: make(mesh, x) for peer, make in peers.items()}
            calls["hdcc"] = _hdcc_call(program, x)
            drift = {engine: _drift(mesh, call, x, inputs[-1]) for engine, call in calls.items()}
            times = {engine: 1e6 * time for engine, time in interleave(calls, rounds).items()}
            ratio = min(times[peer] for peer in peers) / times["hdcc"]
            case = {"mesh": name, "tokens": tokens}
            rows.append(case | {"ratio": ratio, "microseconds": times, "drift": drift})
    return {"peers": {name: version(name) for name in ("onnxruntime", "torch")}, "cases": rows}


def _random_cases(chosen: Iterable[tuple[int, str, int]]) -> Iterator[Case]:
    for width, features, rank in chosen:
        mesh = shapes.random_mesh(width, features, rank)
        yield Case(f"d {width}, {features} {rank}", mesh, shapes.gaussian_inputs(3, 64, width))


def _fitted_cases() -> Iterator[Case]:
    mesh = read_mesh(str(files("hdcc.tools") / "examples" / "mesh.npz"))
    assert mesh.samples is not None
    yield Case("d 576, bundled fit", *shapes.at_scale_one(mesh, mesh.samples))
    inputs = shapes.gaussian_inputs(3, 64, 576)
    yield Case("d 576, default fit's shape", shapes.default_fit_shape(576), inputs)


def _held_to_avx2(weight_bits: int) -> Figures:
    """It runs in another process, since torch reads its limits as it starts."""
    code = f"from {__name__} import print_avx2_figures; print_avx2_figures({weight_bits})"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | HELD_TO_AVX2)
    return dict(json.loads(printed))


def print_avx2_figures(weight_bits: int) -> None:
    print(json.dumps(compare(_random_cases(TUNED_SHAPES), AVX2_PEERS, weight_bits=weight_bits)))


def _hdcc_call(program: Program, x: Rows) -> Call:
    return BoundCall(program.stream() if len(x) == 1 else program, x, shapes.aligned(x))


def _drift(mesh: Mesh, call: Call, x: Rows, passage: Rows) -> float:
    """The drift of a fresh call. One that streams is fed the passage through `x`, row by row."""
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
