from pathlib import Path
from typing import Annotated

import typer

from ....runtime import load
from ....runtime.files import check_folder, check_output
from ....runtime.model_cache import located
from ..options.artifacts import ArtifactArgument, StageOption
from ..options.rows import Q24Option, RowsArgument, read_inputs
from ..terminal import JsonOption, print_json, say


def command(
    source: ArtifactArgument,
    inputs: RowsArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    stage: StageOption = None,
    q24: Q24Option = False,
    counts: Annotated[bool, typer.Option(help="Write every popcount: most of the bytes.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Write every value that the literal engine computes, as .npy and as hex for $readmemh.

    Of a whole model it traces one stage: by default, the first block.
    """
    from ....runtime.verify.tracing import tracer_for
    from ...export.trace_folder import MANIFEST, trace_files, write_trace

    artifact = located(source)
    check_folder(output)
    for path in trace_files(output) if output.is_dir() else ():
        check_output(path, None, inputs)
    target = load(artifact)
    tracer = tracer_for(target, read_inputs(inputs, target, q24), stage, counts)
    manifest = write_trace(tracer, output)
    if as_json:
        print_json({"output": str(output), **manifest})
    else:
        say(
            f"{output}: {len(manifest['signals'])} signals, as .npy and .hex; {MANIFEST} lists them"
        )
