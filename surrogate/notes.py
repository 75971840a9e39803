"""Telling the user what happens during a run."""

import sys

from . import sharding


def inert(text: object) -> str:
    """`text` with each control character spelled out as an escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def note(text: str) -> None:
    if sharding.leads():
        print(inert(text), file=sys.stderr)
