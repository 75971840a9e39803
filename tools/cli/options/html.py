"""`--html FILE`, shared by `eval`, `scan` and `diagnose`."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime.errors import HdccError, inert
from ....runtime.files import check_output

HtmlOption = Annotated[
    Path | None,
    typer.Option(
        "--html", dir_okay=False, metavar="FILE", help="Also write the report as one web page."
    ),
]


def page_writer(path: Path | None, *inputs: Path | None) -> Callable[[dict[str, Any]], None]:
    """What to call with the report. Whatever would stop it is refused now, before the long work."""
    if path is None:
        return lambda report: None
    if path.suffix.lower() not in (".html", ".htm"):  # `--html mesh.hdc` must not cost the mesh
        raise HdccError(f"--html takes the name of the page to write, ending in .html: not {path}")
    folder = path.resolve().parent
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise HdccError(f"cannot write {path} in the folder {folder}: {error.strerror}") from None
    from ....surrogate import sharding
    from ....surrogate.hosts import choose_host

    choose_host()  # names the extra to install, which also brings the plotting library
    from ....surrogate.report import PAGE, write_report

    check_output(path, PAGE, *inputs)

    def write(report: dict[str, Any]) -> None:
        if sharding.leads():
            write_report(report, path)
            print(f"Wrote {inert(path)}", file=sys.stderr)

    return write
