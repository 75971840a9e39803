"""A stream's call from C and from Python: `python -m hdcc.tools.benchmarks.embedded ARTIFACT X`."""

import statistics
import subprocess
import timeit
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import typer

from ...runtime import load
from ...runtime.fast.native import PREFIX
from ..cli.options.artifacts import ArtifactArgument
from ..cli.options.rows import RowsArgument, read_inputs
from ..cli.terminal import print_table

CALLS_BY_TOKENS = {1: 10_000, 64: 400, 512: 50, 8192: 4}


def built(source: Path, folder: Path) -> Path:
    """A C program, linked to the installed library."""
    program, library = folder / source.stem, PREFIX / "lib"
    flags = f"-I{PREFIX}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lhdcc"
    subprocess.run(["cc", "-O2", source, *flags, "-o", program], check=True)
    return program


def main(artifact: ArtifactArgument, inputs: RowsArgument, rounds: int = 15) -> None:
    """Median microseconds on one thread. The two take turns, and both reuse their output."""
    program = load(artifact)
    rows, table = read_inputs(inputs, program), []
    with TemporaryDirectory() as folder:
        timer, raw = built(Path(__file__).with_suffix(".c"), Path(folder)), Path(folder, "rows")
        for tokens, calls in CALLS_BY_TOKENS.items():
            x = np.resize(rows, (tokens, program.width)).astype(np.float32)
            x.tofile(raw)
            call = partial(program.stream(), x, np.empty_like(x))
            from_c, from_python = [], []
            for _ in range(rounds):
                from_c.append(float(subprocess.check_output([timer, artifact, raw, str(calls)])))
                from_python.append(timeit.repeat(call, number=calls, repeat=2)[1] / calls)
            medians = map(statistics.median, (from_c, from_python))
            table.append((tokens, *(f"{seconds * 1e6:,.2f}" for seconds in medians)))
    print_table(("tokens", f"C ({program.isa})", "Python"), table)


if __name__ == "__main__":
    typer.run(main)
