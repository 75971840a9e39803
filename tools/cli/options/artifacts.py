"""Arguments that the commands on artifacts share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime import HdccError
from ....runtime.files import artifacts_in
from ..terminal import print_json, say

ArtifactArgument = Annotated[
    str,
    typer.Argument(metavar="ARTIFACT", help="A .hdc file, a result folder, or a name on the Hub."),
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(help="For the fast engine. Default: 1 for a mesh, and every core for a model."),
]
EngineOption = Annotated[str, typer.Option(help="fast or literal.")]
StageOption = Annotated[
    int | None, typer.Option(help="For a whole model: a stage, by its number in hdcc inspect.")
]


def refuse_options(reason: str, **options: object) -> None:
    """Refuse the first of them that was given."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise HdccError(f"--{name.replace('_', '-')} {reason}")


def report_on_each(
    artifact: Path,
    as_json: bool,
    examine: Callable[[Path], dict[str, Any]],
    show: Callable[[dict[str, Any]], None],
) -> list[dict[str, Any]]:
    """For a folder of several meshes, the JSON is their reports, by path."""
    reports = {str(path): examine(path) for path in artifacts_in(artifact)}
    if as_json:
        print_json({"meshes": reports} if len(reports) > 1 else next(iter(reports.values())))
    for path, report in () if as_json else reports.items():
        say(*[f"== {path}"] * (len(reports) > 1))
        show(report)
    return list(reports.values())
