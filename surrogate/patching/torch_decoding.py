"""The short way for the commonest call: the next token of one sequence.

Between two such calls the model's weights push everything else out of the CPU's caches, so each
distinct operation costs about ten times its usual price. This path makes as few as it can.
"""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from .past import Past

NARROW = {torch.bfloat16: ml_dtypes.bfloat16, torch.float16: np.float16}
"""The types in which inputs are kept for trimming, where float32 is more than they need."""

MOST_TOKENS = 256


class Decoding:
    """Advances a stream of its own in place, and makes a `Past` of it only when asked."""

    def __init__(self, program: Any, past: Past, like: torch.Tensor, trimmable: bool) -> None:
        self.start, self.count = past, 0
        self.stream = past.stream.copy()
        self.x, self.y = np.empty((2, 1, program.width), np.float32)
        with torch.inference_mode(False):
            self.input, self.output = torch.from_numpy(self.x[None]), torch.from_numpy(self.y[None])
        self.rows, self.row = bytearray(), self.x.data.cast("B") if trimmable else b""
        self.narrow = NARROW.get(like.dtype, np.float32)

    def step(self, hidden_states: torch.Tensor) -> torch.Tensor:
        self.input.copy_(hidden_states)
        self.stream(self.x, self.y)
        self.rows += self.row
        self.count += 1
        return torch.empty_like(hidden_states).copy_(self.output)

    def past(self) -> Past:
        if not self.rows:
            return Past(self.stream, self.start.length + self.count) if self.count else self.start
        rows = np.frombuffer(self.rows, np.float32).reshape(self.count, -1)
        return self.start.then(self.stream, rows.astype(self.narrow), None, trimmable=True)
