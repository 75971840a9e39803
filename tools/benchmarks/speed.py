"""Regenerates the performance page. From a checkout: python -m hdcc.tools.benchmarks.speed"""

import json
import os
import platform
import statistics
import subprocess
import sys
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import jinja2
import numpy as np
import typer

from ...compiler import read_mesh
from ...compiler.progress import track
from ...runtime import kernel_sets
from ...runtime.extras import missing
from ..cli.terminal import print_json

try:
    import cpuinfo
    from matplotlib.figure import Figure

    from . import costs
    from .peers import AVX2_PEERS, PEERS, TOKENS, Case, compare, seven_bits, wide
    from .shapes import (
        at_scale_one,
        default_fit_shape,
        drawn_shapes,
        gaussian_inputs,
        random_mesh,
        widened,
    )
except ModuleNotFoundError:
    sys.exit(f"hdcc: {missing('this benchmark', 'bench')}")

REFERENCE_SHAPES = [(5120, "causal", 64), (5120, "causal", 128), (5120, "linear", 1024)]
TUNED_SHAPES = [(576, "causal", 64), (2048, "multiscale", 256), *REFERENCE_SHAPES]
OTHER_SHAPES = [
    (768, "multiscale", 64),
    (960, "causal", 96),
    (1536, "linear", 200),
    (3584, "causal", 160),
    (4096, "linear", 768),
]
DRAWN_SHAPES = 12
HELD_TO_AVX2 = {
    "HDCC_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def _random_case(shape: tuple[int, str, int], inputs: Any = None) -> Case:
    rows = gaussian_inputs(3, 64, shape[0]) if inputs is None else widened(inputs, shape[0])
    return Case("d {}, {} {}".format(*shape), random_mesh(*shape), rows, shape in TUNED_SHAPES)


def _fitted_case() -> Case:
    mesh = read_mesh(str(files("hdcc.tools") / "examples" / "mesh.npz"))
    assert mesh.samples is not None
    return Case(f"d {mesh.width}, bundled fit", *at_scale_one(mesh, mesh.samples))


def _against_peers(rounds: int) -> list[dict[str, Any]]:
    default = Case(
        "d 576, default fit's shape", default_fit_shape(576), gaussian_inputs(3, 64, 576)
    )
    cases = [*map(_random_case, TUNED_SHAPES + OTHER_SHAPES), _fitted_case(), default]
    return [
        row for case in track(cases, "Peers") for row in compare(case, PEERS, rounds, wide=wide)
    ]


def _drawn(rounds: int, seed: int) -> list[dict[str, Any]]:
    shapes = track(drawn_shapes(DRAWN_SHAPES, seed), "Drawn shapes")
    return [row for shape in shapes for row in compare(_random_case(shape), PEERS, rounds)]


def _held_to_avx2() -> Any:
    """In another process, since the peer reads its limits as it starts."""
    if "avx2" not in kernel_sets():
        return []
    command = [sys.executable, "-m", f"{__package__}.speed", "--part", "avx2"]
    return json.loads(subprocess.check_output(command, env=os.environ | HELD_TO_AVX2))


def _other_costs(data: Path) -> dict[str, Any]:
    inputs = np.load(data / "inputs.npy")
    real = Case("d 576, causal 64", *at_scale_one(read_mesh(data / "causal.npz"), inputs))
    references = [_random_case(shape, inputs) for shape in REFERENCE_SHAPES]
    plain = [_random_case(shape) for shape in TUNED_SHAPES]
    return {
        "outliers": {c.name: costs.outliers(c) for c in (real, _fitted_case(), *references)},
        "python_overhead": costs.python_overhead(plain[0]),
        "scaling": {case.name: costs.scaling(case) for case in track(plain, "Threads")},
        "packing": costs.packing(plain[-1]),
        "compiling": {case.name: costs.compiling(case) for case in track(references, "Compiling")},
        "importing": costs.importing(),
    }


def _plot(rows: list[dict[str, Any]], path: Path) -> None:
    names = list(dict.fromkeys(row["case"] for row in rows))
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    for place, tokens in enumerate(TOKENS):
        ratios = [row["ratio"] for row in rows if row["tokens"] == tokens]
        label = f"{tokens} tokens" if tokens > 1 else "1 token, streaming"
        axes.barh(np.arange(len(names)) + (place - 1) * 0.27, ratios, 0.27, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel("times as fast as the fastest peer")
    axes.legend()
    figure.savefig(path, dpi=100)


def main(
    docs: Annotated[Path, typer.Option(help="Where the page and its plot go.")] = Path(
        "docs/results"
    ),
    data: Annotated[Path, typer.Option(help="Holds a real mesh and inputs.")] = Path("tests/data"),
    rounds: int = 9,
    seed: Annotated[int, typer.Option(help="Of the shapes drawn at random.")] = 1,
    part: Annotated[str | None, typer.Option(help="Print only: peers, drawn, avx2, costs.")] = None,
) -> None:
    parts: dict[str, Any] = {
        "peers": lambda: _against_peers(rounds),
        "drawn": lambda: _drawn(rounds, seed),
        "avx2": lambda: [
            row
            for shape in TUNED_SHAPES
            for row in compare(_random_case(shape), AVX2_PEERS, rounds, seven=seven_bits)
        ],
        "costs": lambda: _other_costs(data),
    }
    if part:
        print_json(parts[part]())
        return
    rows = parts["peers"]()
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["geometric_mean"] = statistics.geometric_mean
    page = environment.from_string((files(__package__) / "mesh-speed.md.jinja").read_text()).render(
        rows=rows,
        drawn=parts["drawn"](),
        avx2=_held_to_avx2(),
        costs=parts["costs"](),
        streams=costs.STREAMS,
        cpu=cpuinfo.get_cpu_info(),
        isa=kernel_sets()[0],
        versions={"Python": platform.python_version()}
        | {name: version(name) for name in ("onnxruntime", "torch")},
    )
    _plot(rows, docs / "mesh-speed.png")
    (docs / "mesh-speed.md").write_text(page + "\n")


if __name__ == "__main__":
    typer.run(main)
