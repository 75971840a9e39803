"""`hdcc cache`: what hdcc keeps so that it need not make it again."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime import model_cache
from ....runtime.cache_folder import cache_folder
from ....runtime.fast import weight_cache
from ..terminal import JsonOption, print_json, print_table


def command(
    remove: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Remove this one. It may repeat.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove everything.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List or remove the models that stand for names on the Hub, and packed weights."""
    for name in model_cache.cached_models() if clear else remove or ():
        model_cache.remove(name)
    if clear:
        weight_cache.clear()
    elif remove:
        weight_cache.remove_unused()
    models = {name: _described(path) for name, path in model_cache.cached_models().items()}
    packed = _described(cache_folder("weights"))
    if as_json:
        print_json({"models": models, "packed_weights": packed})
    else:
        rows = (models | {"packed weights": packed}).items()
        cells = ((name, f"{row['bytes'] / 1e6:,.0f}", row["path"]) for name, row in rows)
        print_table(["name", "MB", "path"], cells)


def _described(path: Path) -> dict[str, Any]:
    files = filter(Path.is_file, (path, *path.rglob("*")))
    return {"bytes": sum(file.stat().st_size for file in files), "path": str(path)}
