from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ....runtime import InputError, Program, load
from ....runtime.format.ir import FRACTION_BITS, MUTED, Opcode
from ....runtime.rows import Rows, as_rows
from ..options.artifacts import ArtifactArgument, ThreadsOption
from ..terminal import JsonOption, print_json, print_table, say
from ..timing import interleave

STREAMS = 16


def command(
    artifact: ArtifactArgument,
    inputs: Annotated[Path | None, typer.Option(help="Real rows (.npy) to time it on.")] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, max=1 << 16, help="Tokens a call. May repeat.")
    ] = None,
    threads: ThreadsOption = 1,
    as_json: JsonOption = False,
) -> None:
    """Time an artifact, called from Python with float32 in and out."""
    from ....compiler.array_files import read_array

    program = load(artifact, threads=threads)
    rows = _typical_rows(program) if inputs is None else as_rows(read_array(inputs), program.width)
    rows = rows.reshape(-1, program.width)
    if not len(rows):
        raise InputError(f"{inputs} holds no tokens")

    def first(count: int) -> Rows:
        return rows[np.arange(count) % len(rows)].astype(np.float32)

    calls = {
        (1, n): partial(program.stream(), rows[-1:].astype(np.float32))
        if n == 1
        else partial(program, first(n))
        for n in tokens or (1, 64, 512)
    }
    streams = [program.stream() for _ in range(STREAMS)]
    calls[STREAMS, 1] = partial(program.advance, streams, first(STREAMS), [1] * STREAMS)
    timings = [
        {"sequences": b, "tokens": n, "microseconds": 1e6 * time, "tokens_a_second": b * n / time}
        for (b, n), time in interleave(calls).items()
    ]
    source = str(inputs) if inputs else "synthetic rows in the calibrated range"
    if as_json:
        print_json({"isa": program.isa, "threads": threads, "inputs": source, "timings": timings})
        return
    say(f"{program.isa}, {threads} thread{'s' * (threads > 1)}, on {source}; medians")
    print_table(
        ("sequences", "tokens each", "microseconds a call", "tokens a second"),
        (
            (
                t["sequences"],
                t["tokens"],
                f"{t['microseconds']:,.1f}",
                f"{t['tokens_a_second']:,.0f}",
            )
            for t in timings
        ),
    )


def _typical_rows(program: Program) -> Rows:
    """Rows far outside the calibrated range would take 16 bits, and so mislead."""
    u = np.random.default_rng(0).uniform(-1, 1, (64, program.width)) * 2.0**FRACTION_BITS
    for op in program.artifact.operations:
        if op.code is Opcode.NARROW and op.arguments == (0,) and op.parameters["escape"] >= 0:
            centres = op.tables["centres"] * 2.0 ** op.parameters["centre_shift"]
            spread = 2.0 ** (op.parameters["escape"] + 3 - FRACTION_BITS)
            gains = op.tables["gains"]
            u = (centres + u * spread) * (gains != MUTED) / 2.0**gains
            break
    return u * (program.scale / 2.0**FRACTION_BITS)
