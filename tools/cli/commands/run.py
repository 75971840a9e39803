from pathlib import Path
from typing import Annotated

import typer

from ....runtime import load
from ....runtime.files import ARRAY, check_output, replacing
from ..options.artifacts import ArtifactArgument, ThreadsOption
from ..options.rows import Q24Option, RowsArgument, read_rows
from ..terminal import JsonOption, print_json, say


def command(
    artifact: ArtifactArgument,
    inputs: RowsArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy to write.")],
    engine: Annotated[str, typer.Option(help="fast or literal.")] = "fast",
    threads: ThreadsOption = 1,
    q24: Q24Option = False,
    as_json: JsonOption = False,
) -> None:
    """Run an artifact on an array. Each sequence starts fresh."""
    from ....compiler.array_files import write_array

    check_output(output, ARRAY, artifact, inputs)
    program = load(artifact, engine, threads)
    y = (program.q24 if q24 else program)(read_rows(inputs, program.width, q24))
    with replacing(output, ARRAY) as file:
        write_array(file, y)
    if as_json:
        print_json(
            {"output": str(output), "shape": y.shape, "dtype": y.dtype.name, "engine": engine}
        )
    else:
        say(f"{output}: {y.dtype.name} {list(y.shape)}, from the {engine} engine")
