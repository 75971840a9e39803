from pathlib import Path
from typing import Annotated

import typer

from ...runtime import load
from ...runtime.files import refuse_to_overwrite, replacing
from ..artifact_options import ArtifactArgument, ThreadsOption
from ..terminal import JsonOption, print_json, say


def command(
    artifact: ArtifactArgument,
    inputs: Annotated[Path, typer.Argument(help=".npy: [tokens, d] or [batch, tokens, d].")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy to write.")],
    engine: Annotated[str, typer.Option(help="fast or literal.")] = "fast",
    threads: ThreadsOption = 1,
    q24: Annotated[bool, typer.Option("--q24", help="Take and give int64 Q24.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Run an artifact on an array. Each sequence starts fresh."""
    import numpy as np

    from ...compiler.array_files import read_array

    refuse_to_overwrite(output, artifact, inputs)
    program = load(artifact, engine, threads)
    y = (program.q24 if q24 else program)(read_array(inputs))
    with replacing(output) as file:
        np.save(file, y)
    if as_json:
        print_json(
            {"output": str(output), "shape": y.shape, "dtype": y.dtype.name, "engine": engine}
        )
    else:
        say(f"{output}: {y.dtype.name} {list(y.shape)}, from the {engine} engine")
