"""Options that several commands share, declared once as the fields of a dataclass."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of the command's first parameter, and passes them on as one value."""
    first, *own = inspect.signature(command).parameters.values()
    group = first.annotation
    assert isinstance(group, type) and is_dataclass(group)
    argument, *shared = inspect.signature(group).parameters.values()

    @wraps(command)
    def expanded(**values: Any) -> None:
        fields = {field.name: values.pop(field.name) for field in (argument, *shared)}
        command(group(**fields), **values)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (argument, *own, *shared)]
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in parameters}
    return expanded
