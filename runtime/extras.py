"""The optional dependencies: the command that installs an extra's, wherever hdcc came from."""

import shlex
import sys
from collections.abc import Iterator
from importlib.metadata import requires
from importlib.util import find_spec

from packaging.requirements import Requirement

from .errors import HdccError
from .fast.native import DISTRIBUTION


def missing(what: str, *extras: str) -> HdccError:
    """The error for a feature that needs any one of `extras`."""
    commands = "\nor: ".join(map(_install_command, extras))
    return HdccError(f"{what} needs the {' or the '.join(extras)} extra. Run: {commands}")


def require(what: str, extra: str, *modules: str) -> None:
    """Refuses, unless these modules of that extra are installed."""
    if not all(map(find_spec, modules)):
        raise missing(what, extra)


def _install_command(extra: str) -> str:
    """It names the packages themselves, since hdcc's own name is in no index."""
    return shlex.join([sys.executable, "-m", "pip", "install", *_requirements(extra)])


def _requirements(extra: str) -> Iterator[str]:
    for requirement in map(Requirement, requires(DISTRIBUTION) or ()):
        if requirement.marker and requirement.marker.evaluate({"extra": extra}):
            requirement.marker = None
            if requirement.name == DISTRIBUTION:
                yield from _requirements(*requirement.extras)
            else:
                yield str(requirement)
