"""Arguments that the commands on artifacts share."""

from pathlib import Path
from typing import Annotated

import typer

ArtifactArgument = Annotated[Path, typer.Argument(metavar="ARTIFACT", help="A compiled .hdc file.")]
ThreadsOption = Annotated[int, typer.Option(help="Threads for the fast engine.")]
