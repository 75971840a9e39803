from pathlib import Path
from typing import Annotated

import typer

from ....runtime import load
from ....runtime.files import ARRAY, check_output, replacing
from ....runtime.model_cache import located
from ..options.artifacts import ArtifactArgument, EngineOption, ThreadsOption
from ..options.rows import Q24Option, RowsArgument, read_inputs
from ..terminal import JsonOption, print_json, say


def command(
    source: ArtifactArgument,
    inputs: RowsArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy to write.")],
    engine: EngineOption = "fast",
    threads: ThreadsOption = None,
    q24: Q24Option = False,
    as_json: JsonOption = False,
) -> None:
    """Run an artifact on an array. Each sequence starts fresh."""
    from ....runtime.array_files import write_array

    artifact = located(source)
    check_output(output, ARRAY, artifact, inputs)
    target = load(artifact, engine, threads)
    x = read_inputs(inputs, target, q24)
    y = target.q24(x) if q24 else target(x)
    with replacing(output, ARRAY) as file:
        write_array(file, y)
    if as_json:
        print_json(
            {"output": str(output), "shape": y.shape, "dtype": y.dtype.name, "engine": engine}
        )
    else:
        say(f"{output}: {y.dtype.name} {list(y.shape)}, from the {engine} engine")
