"""The one command that runs the benchmarks and writes their pages."""

import json
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from ...runtime import HdccError
from ...runtime.extras import missing
from ...runtime.heap import keep_freed_memory

try:
    from . import (
        attached,
        draft_forms,
        large_models,
        last_word,
        mesh_controls,
        mesh_quality,
        mesh_speed,
        opening,
        pages,
        quality,
        routing,
        serving,
        speculation,
        speed,
    )
    from .run import Parts, Run
except ModuleNotFoundError:
    sys.exit(f"hdcc: {missing('a benchmark', 'bench')}")

BENCHMARKS = {
    "quality": quality.parts,
    "last-word": last_word.parts,
    "routing": routing.parts,
    "speed": speed.parts,
    "opening": opening.parts,
    "serving": serving.parts,
    "speculation": speculation.parts,
    "draft-forms": draft_forms.parts,
    "large-models": large_models.parts,
    "mesh-quality": mesh_quality.parts,
    "mesh-controls": mesh_controls.parts,
    "mesh-speed": mesh_speed.parts,
    "attached": attached.parts,
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME...",
            help=f"{', '.join(BENCHMARKS)} or all. Some of a benchmark's parts are named by a "
            "pattern, as in 'speed/GPT-2/*'. The name pages measures nothing: it rewrites the "
            "tables and plots of docs/results and the README from the published figures.",
        ),
    ],
    quick: Annotated[
        bool, typer.Option("--quick", help="Only check that they run, on tiny models.")
    ] = False,
    work: Annotated[
        Path, typer.Option(file_okay=False, help="Keeps the models' files and each finished part.")
    ] = Path("build/benchmarks"),
    corpora: Annotated[Path | None, typer.Option(exists=True, help="The texts' folder.")] = None,
    llama: Annotated[Path | None, typer.Option(exists=True, help="llama.cpp's folder.")] = None,
    only_list: Annotated[bool, typer.Option("--list", help="Name the parts, and stop.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Measure finished parts anew.")] = False,
    publish: Annotated[
        bool, typer.Option("--publish", help="Put the figures in docs/results, with the pages.")
    ] = False,
) -> None:
    """Measure, and print each part's figures as a line of JSON. Run it again to resume."""
    if names == ["pages"]:
        pages.write()
        return
    if quick and publish:
        raise typer.BadParameter("the figures of --quick mean nothing, and cannot be published")
    keep_freed_memory()
    with TemporaryDirectory(prefix="hdcc-") as scratch:
        run = Run(Path(scratch), quick=True) if quick else Run(work, False, corpora, llama)
        os.environ["HDCC_CACHE"] = str(run.work.resolve() / "cache")
        for name, part in _parts(run, names).items():
            if only_list:
                print(name)
                continue
            record = run.measured(name, part, again)
            print(json.dumps({"part": name} | record), flush=True)
            if publish:
                pages.publish(name, record)
    if publish:
        pages.write()


def _parts(run: Run, patterns: list[str]) -> Parts:
    """The parts that names on the command line stand for. They share what their benchmark holds."""
    offered, chosen = {name: parts(run) for name, parts in BENCHMARKS.items()}, Parts()
    for pattern in patterns:
        first, _, rest = pattern.partition("/")
        found = {
            f"{benchmark}/{name}": part
            for benchmark, parts in offered.items()
            for name, part in parts.items()
            if first in (benchmark, "all") and fnmatchcase(name, rest or "*")
        }
        if not found:
            raise typer.BadParameter(f"no part is named {pattern}: 'all --list' names every part")
        chosen |= found
    return chosen


if __name__ == "__main__":
    try:
        app(prog_name="python -m hdcc.tools.benchmarks")
    except HdccError as error:
        sys.exit(f"hdcc: {error}")
