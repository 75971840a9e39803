"""Regenerates the figures of docs/results/large-models.md: time and memory, as models grow.

Each step is a command in a process of its own. Its figures stay in the output folder, with the
checkpoints and the compiled files, and it is not run again. It needs Linux.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import jinja2
import typer

from ...runtime.files import WHOLE_MODEL, replacing
from . import random_checkpoint
from .random_checkpoint import SHAPES

Figures = dict[str, Any]

CASES = "135M-8", "1.5B-8", "135M-12", "3B-12"
"""Each is a shape, and the bits of its weights."""
WRITTEN = "The tide", "--tokens", 16, "--temperature", 0.8, "--seed", 7, "--threads", 1
VERIFIED_TOKENS = 8
ANY_KL = 1
"""So that no case searches for matrices to widen, which random weights may need."""
HDCC = sys.executable, "-m", "hdcc.tools"
MARKER = "<!-- python -m hdcc.tools.benchmarks.large_models writes the rest of this page -->"


def measured(*command: object) -> Figures:
    """Its processor seconds, the peak of its resident bytes, and what it printed."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(words, stdout=output)
        _, status, used = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        printed = output.read().decode()
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, words, printed)
    seconds = used.ru_utime + used.ru_stime
    return {"seconds": seconds, "peak": 1024 * used.ru_maxrss, "printed": printed}


def measure(case: str, output: Path, record: Path) -> None:
    size, bits = case.split("-")
    checkpoint, model = output / size, output / f"{case}.hdc"
    found: dict[str, Figures] = json.loads(record.read_text()) if record.exists() else {}

    def compiled() -> Figures:
        if not checkpoint.exists():
            measured(sys.executable, "-m", random_checkpoint.__name__, size, checkpoint)
        options = "--weight-bits", bits, "--max-kl", ANY_KL, "-o", model
        return measured(*HDCC, "compile", checkpoint, *options) | {"bytes": model.stat().st_size}

    def exported(folder: Path) -> Figures:
        figures = measured(*HDCC, "export", model, "-o", folder, "--name", "writer")
        measured("cc", "-O2", *folder.glob("*.c"), "-o", folder / "a", "-lpthread", "-lm")
        found["generate in C"] = measured(folder / "a", "generate", folder / WHOLE_MODEL, *WRITTEN)
        if found["generate in C"]["printed"] != found["generate"]["printed"]:
            raise RuntimeError(f"the exported program of {case} does not write what Python does")
        return figures

    with tempfile.TemporaryDirectory(dir=output) as folder:
        steps: dict[str, Callable[[], Figures]] = {
            "compile": compiled,
            "inspect": lambda: measured(*HDCC, "inspect", model),
            "generate": lambda: measured(*HDCC, "generate", model, *WRITTEN),
            "export": lambda: exported(Path(folder)),
            "verify": lambda: measured(*HDCC, "verify", model, "--tokens", VERIFIED_TOKENS),
        }
        for name in (name for name in steps if name not in found):
            found[name] = own = steps[name]()
            with replacing(record) as file:
                file.write(json.dumps(found, indent=2).encode())
            typer.echo(f"{case}, {name}: {own['seconds']:.1f} s, {own['peak']:,} bytes")


def write_page(page: Path, results: dict[str, Figures]) -> None:
    source = files(__package__).joinpath("large_models.md.jinja").read_text()
    template = jinja2.Template(source, trim_blocks=True, undefined=jinja2.StrictUndefined)
    figures = template.render(results=results, shapes=SHAPES, verified=VERIFIED_TOKENS)
    page.write_text(f"{page.read_text().partition(MARKER)[0]}{MARKER}\n\n{figures}")


def main(
    output: Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="A folder.")],
    case: Annotated[list[str] | None, typer.Option(help="Run only this. Default: all.")] = None,
    page: Annotated[
        Path | None, typer.Option(exists=True, help="docs/results/large-models.md")
    ] = None,
) -> None:
    if unknown := set(case or ()) - set(CASES):
        raise typer.BadParameter(f"no case {', '.join(unknown)}: choose from {', '.join(CASES)}")
    output.mkdir(parents=True, exist_ok=True)
    records = {name: output / f"{name}.json" for name in CASES}
    for name in case or CASES:
        measure(name, output, records[name])
    if page:
        write_page(page, {n: json.loads(p.read_text()) for n, p in records.items() if p.exists()})


if __name__ == "__main__":
    typer.run(main)
