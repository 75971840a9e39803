"""The `hdcc` command: finds the subcommands, and turns errors into one plain message."""

import importlib
import pkgutil
import sys

import typer

from ..runtime.errors import HdccError
from . import commands
from .terminal import inert


def build() -> typer.Typer:
    app = typer.Typer(
        help="Compile fitted meshes to exact integer arithmetic, run them, and measure the cost.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        app.command(found.name, cls=getattr(module, "Command", None))(module.command)
    app.callback()(lambda: None)
    return app


def main() -> None:
    try:
        build()(prog_name="hdcc")
    except (HdccError, OSError, MemoryError) as error:
        lines = (str(error) or "out of memory").split("\n")
        sys.exit("hdcc: " + "\n  ".join(map(inert, lines)))
