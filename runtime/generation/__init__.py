"""The one generation loop, under `generate`, `Chat`, the commands, the harness and the server."""

from .generation import Generation, Step
from .receipts import replay
from .request import Request
from .scheduler import Scheduler

__all__ = ["Generation", "Request", "Scheduler", "Step", "replay"]
