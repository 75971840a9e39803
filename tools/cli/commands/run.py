from pathlib import Path
from typing import Annotated

import typer

from ....runtime import load
from ....runtime.files import refuse_to_overwrite, replacing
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
    import numpy as np

    refuse_to_overwrite(output, artifact, inputs)
    program = load(artifact, engine, threads)
    y = (program.q24 if q24 else program)(read_rows(inputs, program.width, q24))
    with replacing(output) as file:
        np.save(file, y)
    if as_json:
        print_json(
            {"output": str(output), "shape": y.shape, "dtype": y.dtype.name, "engine": engine}
        )
    else:
        say(f"{output}: {y.dtype.name} {list(y.shape)}, from the {engine} engine")
