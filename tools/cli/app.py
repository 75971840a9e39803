"""The `hdcc` command: finds the subcommands, and turns errors into one plain message."""

import importlib
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ...runtime.errors import HdccError, inert
from ...runtime.fast.native import lib, text
from . import commands
from .parsing import Command

SHARDED = ("scan", "fit", "eval", "compress")
"""Under torchrun, any other command runs in the first process alone."""


def build() -> typer.Typer:
    app = typer.Typer(
        help="Compile models and meshes to exact integers, run them, and measure the cost.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        app.command(found.name, cls=getattr(module, "Command", Command))(module.command)
    app.callback()(_join_other_processes)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hdcc {text(lib.hdcc_version())}")
        raise typer.Exit


def _join_other_processes(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Only under torchrun: WORLD_SIZE alone may be left over from some other job."""
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if context.invoked_subcommand in SHARDED:
            from ...surrogate.sharding import joined

            context.with_resource(joined())
        elif int(os.environ["RANK"]):
            raise typer.Exit


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that drafts are removed."""

    def leave(number: int, frame: object) -> None:
        if not isinstance(sys.exception(), SystemExit):  # A second signal spares the cleanup.
            sys.exit(128 + number)

    # A signal that is ignored, as under nohup, stays so.
    if sys.platform == "win32":
        ending = signal.SIGTERM, signal.SIGBREAK
    else:
        ending = signal.SIGTERM, signal.SIGHUP
    taken = [n for n in ending if signal.getsignal(n) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name or a text may not fit its encoding
        sys.stdout.reconfigure(errors="backslashreplace", newline="\n")
    try:
        with _exiting_on_signals():
            build()(prog_name="hdcc")
    except (HdccError, OSError, MemoryError) as error:
        lines = (str(error) or "out of memory").split("\n")
        sys.exit("hdcc: " + "\n  ".join(map(inert, lines)))
