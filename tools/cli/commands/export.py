"""`hdcc export`: a folder of C that runs an artifact."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ....runtime import Model, load
from ....runtime.files import WHOLE_MODEL, check_folder
from ....runtime.model_cache import located
from ..options.artifacts import ArtifactArgument
from ..terminal import JsonOption, print_json, say


def command(
    source: ArtifactArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    name: Annotated[
        str | None, typer.Option(help="The prefix of its C names. Default: the folder's name.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace sources, or a model.hdc, that differ.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a folder of C that runs an artifact, and needs only a C compiler."""
    from ...export.c_folder import export, name_for

    artifact = located(source)
    check_folder(output)
    name = name_for(output) if name is None else name
    target = load(artifact)
    files = export(target, output, name, force)
    folder, whole = shlex.quote(str(output)), isinstance(target, Model)
    build = f"cc -O2 {folder}/*.c -o {folder}/{'model' if whole else 'mesh'} -lpthread -lm"
    if as_json:
        print_json({"output": str(output), "name": name, "files": files, "build": build})
    else:
        place = WHOLE_MODEL if whole else f"{name}_artifact"
        say(f"{output}: {len(files)} files, with the artifact as {place}", build)
