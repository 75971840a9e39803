"""The engine's other costs: outliers, Python, threads, packing, loading and compiling."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...compiler import compile_mesh
from ...runtime import Program, load
from ...runtime.fast.native import ffi, lib
from ..cli.timing import interleave
from .ceiling import probes
from .peers import TOKENS, Case, hdcc_call
from .shapes import gaussian_inputs, lengthened

STREAMS = 24


def _compiled(case: Case, **options: Any) -> bytes:
    return compile_mesh(case.mesh, case.inputs[:-1], **options).data


def outliers(case: Case) -> list[float]:
    """Time on real activations over time on Gaussian ones, each compiled for its own."""
    noise = gaussian_inputs(*case.inputs.shape) * case.inputs[:, 1:].std()
    cases = case, replace(case, inputs=noise)
    programs = [load(_compiled(each)) for each in cases]
    ratios = []
    for tokens in TOKENS:
        rows = [lengthened(each.inputs[-1], tokens + 1) for each in cases]
        chosen = [x[1:] if tokens == 1 else x[:-1] for x in rows]
        seconds = interleave(dict(enumerate(map(hdcc_call, programs, chosen))), 15)
        ratios.append(seconds[0] / seconds[1])
    return ratios


def python_overhead(case: Case) -> float:
    """Microseconds that `stream(x)` adds to the C call, making the output array included."""
    program: Any = load(_compiled(case))
    x, stream, calls = case.inputs[-1, 1:2], program.stream(), 100
    rows = [ffi.from_buffer(buffer) for buffer in (x, np.empty_like(x))]
    workspace = program.engine.workspaces.take()
    program.engine.workspaces.idle.append(workspace)
    in_c = partial(probes().repeat_step, lib.hdcc_step, workspace, stream.state, *rows, calls)
    seconds = interleave({"python": partial(stream, x), "c": in_c}, 21)
    return (seconds["python"] - seconds["c"] / calls) * 1e6


def _gain(slow: Callable[[], object], fast: Callable[[], object]) -> float:
    seconds = interleave({"slow": slow, "fast": fast}, 15)
    return seconds["slow"] / seconds["fast"]


def scaling(case: Case) -> dict[str, Any]:
    """The gain from a second thread, and from advancing many streams in one call."""
    data = _compiled(case)
    one, two = load(data), load(data, threads=2)
    rows = [lengthened(case.inputs[-1], tokens) for tokens in TOKENS]
    streams, x = [one.stream() for _ in range(STREAMS)], case.inputs[-1, 1 : STREAMS + 1]
    return {
        "threads": [_gain(hdcc_call(one, x), hdcc_call(two, x)) for x in rows],
        "streams": _gain(
            lambda: [stream(x[i : i + 1]) for i, stream in enumerate(streams)],
            partial(one.advance, streams, x, [1] * STREAMS),
        ),
    }


def packing(case: Case) -> float:
    """A single token's gain from 4-bit weights over 8-bit ones."""
    programs = [load(_compiled(case, weight_bits=bits, max_drift=1)) for bits in (8, 4)]
    slow, fast = (hdcc_call(program, case.inputs[-1, :1]) for program in programs)
    return _gain(slow, fast)


def _seconds(call: Callable[[], object], repeats: int = 5) -> float:
    return interleave({"only": call}, repeats, turn=0)["only"]


def compiling(case: Case) -> dict[str, float]:
    """Once the JIT is warm."""
    start = time.perf_counter()
    program: Program = load(_compiled(case))
    seconds = time.perf_counter() - start
    literal, x = load(program.data, "literal"), case.inputs[-1]
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "mesh.hdc"))
        return {
            "compile_seconds": seconds,
            "bytes": len(program.data),
            "bytes_at_6_bits": len(_compiled(case, weight_bits=6, max_drift=0.1)),
            "load_milliseconds": 1e3 * _seconds(partial(load, path)),
            "literal_tokens_a_second": len(x) / _seconds(partial(literal, x), 1),
        }


def importing() -> float:
    """Milliseconds for `import hdcc.runtime`, after NumPy."""
    code = (
        "import numpy, time; start = time.perf_counter(); import hdcc.runtime; "
        "print(time.perf_counter() - start)"
    )
    runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7)]
    return 1e3 * statistics.median(runs)
