"""What every compression says and checks before its long work."""

from functools import partial
from typing import Any

from .. import sharding
from ..fitting.store import check_room
from .costs import in_words
from .stages import Stages
from .workspace import Workspace


def gate_in_words(expected: dict[str, Any]) -> str:
    return "Gate: KL at most {kl:g}, agreement at least {agreement:.2%}".format(**expected["gate"])


def begin(expected: dict[str, Any], remark: str, work: Workspace, stages: Stages) -> None:
    stages.note(f"This takes {in_words(expected)}{remark}.")
    stages.note(gate_in_words(expected))
    if held := work.held_bytes():
        stages.note(f"Resuming from {work.folder}")
    sharding.led(partial(check_room, work.folder, expected["disk_bytes"] - held))
