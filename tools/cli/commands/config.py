import shlex
from typing import Annotated

import typer

from ....runtime.errors import HdccError
from ....runtime.fast.native import PREFIX
from ..terminal import JsonOption, print_json


def command(
    cflags: Annotated[bool, typer.Option("--cflags", help="Flags for compiling.")] = False,
    libs: Annotated[bool, typer.Option("--libs", help="Flags for linking.")] = False,
    cmakedir: Annotated[bool, typer.Option("--cmakedir", help="The folder for hdcc_DIR.")] = False,
    pkgconfigdir: Annotated[
        bool, typer.Option("--pkgconfigdir", help="The folder for PKG_CONFIG_PATH.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Say how to build against the C library that came with this package."""
    library = PREFIX / "lib"
    answers = {
        "cflags": shlex.join([f"-I{PREFIX / 'include'}"]),
        "libs": shlex.join([f"-L{library}", f"-Wl,-rpath,{library}", "-lhdcc"]),
        "cmakedir": str(library / "cmake" / "hdcc"),
        "pkgconfigdir": str(library / "pkgconfig"),
    }
    wanted = zip(answers.items(), (cflags, libs, cmakedir, pkgconfigdir), strict=True)
    chosen = dict(item for item, asked in wanted if asked)
    if as_json:
        print_json(chosen or answers)
    elif chosen:
        print(*chosen.values())
    else:
        raise HdccError(f"say what to print: {', '.join(f'--{key}' for key in answers)}")
