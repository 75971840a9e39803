"""The optional dependencies: the command that installs an extra's, wherever hdcc came from."""

import shlex
import sys
from importlib.metadata import requires

from packaging.requirements import Requirement

from .errors import HdccError
from .fast.native import DISTRIBUTION


def missing(what: str, *extras: str) -> HdccError:
    """The error for a feature that needs any one of `extras`."""
    commands = "\nor: ".join(map(_install_command, extras))
    return HdccError(f"{what} needs the {' or the '.join(extras)} extra. Run: {commands}")


def _install_command(extra: str) -> str:
    """It names the packages themselves, since hdcc's own name is in no index."""
    wanted = []
    for requirement in map(Requirement, requires(DISTRIBUTION) or ()):
        if requirement.marker and requirement.marker.evaluate({"extra": extra}):
            requirement.marker = None
            wanted.append(str(requirement))
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
