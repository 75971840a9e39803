"""Telling the user what happens during a run."""

import sys

from ..runtime.errors import inert
from . import sharding


def note(text: str) -> None:
    if sharding.leads():
        print(inert(text), file=sys.stderr)
