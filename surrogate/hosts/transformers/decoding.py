"""The short way for the commonest call: the next token of one sequence.

Between two such calls the model's weights push everything else out of the CPU's caches, so each
distinct operation costs about ten times its usual price. This path makes as few as it can.
"""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from ....runtime.bound import BoundCall
from ..history import History
from ..runs import Run

HALF_TYPES = {torch.bfloat16: ml_dtypes.bfloat16, torch.float16: np.float16}


def as_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """A view of a CPU tensor, in its own type."""
    stored = HALF_TYPES.get(tensor.dtype)
    return tensor.numpy() if stored is None else tensor.view(torch.int16).numpy().view(stored)


class Decoding:
    """Advances a stream of its own in place, and makes a `History` of it only when asked."""

    def __init__(self, own: Run, history: History, like: torch.Tensor, truncatable: bool) -> None:
        self.run, self.start, self.count, self.shape = own, history, 0, like.shape
        with torch.inference_mode(False):
            dtype = like.dtype if like.dtype in HALF_TYPES else torch.float32
            self.input, self.output = torch.empty((2, *like.shape), dtype=dtype, device="cpu")
        x, y = as_numpy(self.input[0]), as_numpy(self.output[0])
        self.call = BoundCall(history.stream.copy(), x, y)
        self.rows, self.row = bytearray(), x.view(np.uint8).data if truncatable else b""

    def goes_on(self, own: Run, hidden_states: torch.Tensor) -> bool:
        return (
            own is self.run
            and hidden_states.shape == self.shape
            and not hidden_states.requires_grad
        )

    def step(self, hidden_states: torch.Tensor) -> torch.Tensor:
        self.input.copy_(hidden_states)
        self.call()
        self.rows += self.row
        self.count += 1
        output: torch.Tensor = self.output.to(hidden_states, copy=True)
        return output

    def history(self) -> History:
        if not self.rows:
            return (
                History(self.call.target, self.start.length + self.count)
                if self.count
                else self.start
            )
        rows = np.frombuffer(self.rows, self.call.x.dtype).reshape(self.count, -1)
        return self.start.then(self.call.target, rows, None, truncatable=True)
