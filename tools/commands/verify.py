from pathlib import Path
from typing import Annotated

import typer

from ...runtime import load
from ..artifact_options import ArtifactArgument
from ..terminal import JsonOption, print_json, say


def command(
    artifact: ArtifactArgument,
    inputs: Annotated[Path | None, typer.Option(help="Rows (.npy) to check as well.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check that both engines, on every kernel set of this CPU, agree on every bit."""
    from ...compiler.array_files import read_array
    from ...runtime.rows import as_rows
    from ...runtime.verification import Verifier, known_answer, worst_cases

    program = load(artifact)
    cases = list(worst_cases(program))
    if inputs is not None:
        x = as_rows(read_array(inputs), program.width)
        sequences = x.reshape((1, 1, *x.shape)[-3:])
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
    if as_json:
        print_json(
            {
                "agree": not mismatches,
                "kernel_sets": isas,
                "tokens": tokens,
                "known_answer_checked": recorded is not None,
                "mismatches": mismatches,
            }
        )
    elif mismatches:
        say("MISMATCH", *mismatches)
    else:
        say(
            f"every bit agrees: the literal engine and {', '.join(isas)}",
            f"checked {tokens:,} tokens: worst cases{f' and {inputs}' if inputs else ''}",
            "the known answer matches" if recorded else "the artifact records no known answer",
        )
    if mismatches:
        raise typer.Exit(1)
