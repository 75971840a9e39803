from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ....runtime import InputError, Model, Program, load
from ....runtime.format.ir import FRACTION_BITS, MUTED, Opcode
from ....runtime.model_cache import located
from ....runtime.rows import Rows
from ..options.artifacts import ArtifactArgument, ThreadsOption, report_on_each
from ..options.rows import read_inputs
from ..terminal import JsonOption, print_table, say
from ..timing import interleave

STREAMS = 16
SIZES = 1, 64, 512
SHORT_CONTEXT = 32

Calls = dict[tuple[int, int], Callable[[], object]]
"""By the number of sequences, and of tokens in each."""


def command(
    source: ArtifactArgument,
    inputs: Annotated[
        Path | None, typer.Option(help="Real rows or token ids (.npy) to time it on.")
    ] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, max=1 << 16, help="Tokens a call. May repeat.")
    ] = None,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time an artifact, called from Python: a mesh with float32 in and out, a model with tokens."""
    artifact = located(source)

    def examine(path: Path) -> dict[str, Any]:
        target = load(path, threads=threads)
        x = None if inputs is None else read_inputs(inputs, target)
        if x is not None and not x.size:
            raise InputError(f"{inputs} holds no tokens")
        whole = isinstance(target, Model)
        calls = (_model_calls if whole else _mesh_calls)(target, x, tokens)
        timings = [
            {
                "sequences": b,
                "tokens": n,
                "microseconds": 1e6 * time,
                "tokens_a_second": b * n / time,
            }
            for (b, n), time in interleave(calls, 3 if whole else 9).items()
        ]
        made = "drawn tokens" if whole else "synthetic rows in the calibrated range"
        used = target.threads if whole else threads or 1
        return {
            "isa": target.isa,
            "threads": used,
            "inputs": str(inputs or made),
            "timings": timings,
        }

    report_on_each(artifact, as_json, examine, _show)


def _show(report: dict[str, Any]) -> None:
    threads = report["threads"]
    say(f"{report['isa']}, {threads} thread{'s' * (threads > 1)}, on {report['inputs']}; medians")
    print_table(
        ("sequences", "tokens each", "microseconds a call", "tokens a second"),
        (
            (
                t["sequences"],
                t["tokens"],
                f"{t['microseconds']:,.1f}",
                f"{t['tokens_a_second']:,.0f}",
            )
            for t in report["timings"]
        ),
    )


def _mesh_calls(program: Program, x: Rows | None, tokens: list[int] | None) -> Calls:
    rows = (_typical_rows(program) if x is None else x).reshape(-1, program.width)

    def first(count: int) -> Rows:
        return rows[np.arange(count) % len(rows)].astype(np.float32)

    calls: Calls = {
        (1, n): partial(program.stream(), rows[-1:].astype(np.float32))
        if n == 1
        else partial(program, first(n))
        for n in tokens or SIZES
    }
    streams = [program.stream() for _ in range(STREAMS)]
    calls[STREAMS, 1] = partial(program.advance, streams, first(STREAMS), [1] * STREAMS)
    return calls


def _model_calls(model: Model, x: Rows | None, tokens: list[int] | None) -> Calls:
    """Each call gives only the last logits. One token follows a short context; more start fresh."""
    from ....runtime.verify.models import drawn_tokens

    ids = drawn_tokens(model, SIZES[-1]) if x is None else x.ravel()

    def call(sequences: int, count: int) -> Callable[[], None]:
        streams = [model.stream() for _ in range(sequences)]
        before = min(SHORT_CONTEXT, model.context - 1) if count == 1 else 0
        model.advance(streams, np.resize(ids, sequences * before), [before] * sequences, before > 0)
        given = np.resize(np.roll(ids, -before), sequences * count)

        def advance() -> None:
            model.advance(streams, given, [count] * sequences, last=True)
            for stream in streams:
                stream.truncate(before)

        return advance

    shapes = [(1, n) for n in tokens or (min(n, model.context) for n in SIZES)]
    return {shape: call(*shape) for shape in [*shapes, (STREAMS, 1)]}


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
