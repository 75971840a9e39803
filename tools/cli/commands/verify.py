from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime import HdccError, Program, load
from ....runtime.files import ARRAY, check_output, replacing
from ....runtime.rows import Rows, as_sequences
from ..options.artifacts import ArtifactArgument
from ..options.rows import Q24Option, read_rows
from ..terminal import JsonOption, print_json, say

Findings = tuple[dict[str, Any], list[str]]
"""A report with its `mismatches`, and what to say if there are none."""


def command(
    artifact: ArtifactArgument,
    inputs: Annotated[Path | None, typer.Option(help="Rows (.npy) to check as well.")] = None,
    outputs: Annotated[
        Path | None, typer.Option(help="Another implementation's outputs (.npy) for --inputs.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Its trace for --inputs: any of hdcc trace's files.")
    ] = None,
    export_inputs: Annotated[
        Path | None, typer.Option(help="Write the worst-case inputs (.npy), as one sequence.")
    ] = None,
    q24: Q24Option = False,
    as_json: JsonOption = False,
) -> None:
    """Check that every engine, or someone else's, agrees with the literal one on every bit."""
    if inputs is None and (outputs or trace):
        raise HdccError("--outputs and --trace need the --inputs that gave them")
    program = load(artifact)
    x = None if inputs is None else read_rows(inputs, program.width, q24)
    if export_inputs:
        check_output(export_inputs, ARRAY, artifact, inputs, outputs)
        _export(program, export_inputs, q24)

    if x is not None and (outputs or trace):
        report, lines = _check_theirs(program, x, outputs, trace)
    else:
        report, lines = _check_ours(program, x, inputs)
    mismatches = report["mismatches"]
    if as_json:
        print_json({"agree": not mismatches, **report})
    else:
        say(*(["MISMATCH", *mismatches] if mismatches else lines))
        say(*([f"the worst-case inputs are in {export_inputs}"] if export_inputs else []))
    if mismatches:
        raise typer.Exit(1)


def _export(program: Program, path: Path, q24: bool) -> None:
    import numpy as np

    from ....compiler.array_files import write_array
    from ....runtime.rows import to_q24
    from ....runtime.verify.differences import worst_cases

    x = np.concatenate([rows for _, rows in worst_cases(program)])
    with replacing(path, ARRAY) as file:
        write_array(file, to_q24(x, program.artifact.exponent) if q24 else x)


def _check_ours(program: Program, x: Rows | None, inputs: Path | None) -> Findings:
    from ....runtime.verify.differences import Verifier, known_answer, worst_cases

    cases: list[tuple[str, Rows]] = list(worst_cases(program))
    if x is not None:
        program.q24(x) if x.dtype.kind == "i" else program(x)  # names the place of a bad value
        sequences = as_sequences(x)
        cases += [(f"{inputs}, sequence {i}", rows) for i, rows in enumerate(sequences)]
    verifier = Verifier(program.data)
    mismatches = [f"{name}: {found}" for name, rows in cases if (found := verifier.check(rows))]
    recorded = program.provenance.get("known_answer")
    mismatches += [
        f"{name} does not give the known answer in the artifact's record"
        for name, engine in [("literal", verifier.literal), *((p.isa, p) for p in verifier.fast)]
        if recorded is not None and known_answer(engine) != recorded
    ]
    isas, tokens = [fast.isa for fast in verifier.fast], sum(len(rows) for _, rows in cases)
    report = {
        "kernel_sets": isas,
        "tokens": tokens,
        "known_answer_checked": recorded is not None,
        "mismatches": mismatches,
    }
    return report, [
        f"every bit agrees: the literal engine and {', '.join(isas)}",
        f"checked {tokens:,} tokens: worst cases{f' and {inputs}' if inputs else ''}",
        "the known answer matches" if recorded else "the artifact records no known answer",
    ]


def _check_theirs(program: Program, x: Rows, outputs: Path | None, trace: Path | None) -> Findings:
    from ....compiler.array_files import read_array
    from ....runtime.verify.differences import compare_outputs
    from ....runtime.verify.tracing import MeshTracer
    from ...export.trace_folder import compare_trace, trace_files

    if not x.size:
        raise HdccError("the inputs have no tokens, so there is nothing to compare")
    paths, differences = [], []
    if trace:
        if not (paths := trace_files(trace)):
            raise HdccError(f"{trace} has no file with a name that hdcc trace writes")
        counts = any(path.stem.endswith("counts") for path in paths)
        differences.append(compare_trace(MeshTracer(program, x, counts), paths))
    if outputs:
        paths.append(outputs)
        differences.append(compare_outputs(program, x, read_array(outputs), str(outputs)))
    tokens = x.size // program.width
    report = {
        "files": list(map(str, paths)),
        "tokens": tokens,
        "mismatches": [difference for difference in differences if difference],
    }
    what = f"{len(paths)} files" if len(paths) > 1 else paths[0]
    return report, [f"every bit agrees: the literal engine and {what}, on {tokens:,} tokens"]
