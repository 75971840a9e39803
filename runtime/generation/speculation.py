"""What speculative decoding needs from Python: a draft that suits, and the costs on this machine.

The guesses themselves are chosen by the C library, in csrc/engine/guess.c.
"""

import statistics
from collections import deque
from itertools import zip_longest
from typing import TYPE_CHECKING

from ..errors import HdccError

if TYPE_CHECKING:
    from ..model import Model

USUAL_TOKEN_COST, TOKEN_COSTS = 0.06, (0.02, 0.6)
"""What is assumed before any pass is timed, and the range that a measurement is held to."""
USUAL_STEP_COST = 0.05
REMEMBERED = 31


class PassCost:
    """What a token in a pass and a step of the draft cost, where a pass of no tokens costs 1.

    They are learnt from the passes that the model runs anyway.
    """

    def __init__(self) -> None:
        self.token, self.draft_step = USUAL_TOKEN_COST, USUAL_STEP_COST
        self._tokens = deque([self.token] * 3, maxlen=REMEMBERED)
        self._steps = deque([self.draft_step] * 2, maxlen=REMEMBERED)
        self._last = 0, 0.0

    def record(self, tokens: int, seconds: float, draft_steps: int, draft_seconds: float) -> None:
        """Two passes in a row have about the same context and load, and so can be compared."""
        (other_tokens, other_seconds), self._last = self._last, (tokens, seconds)
        if other_tokens and max(tokens, other_tokens) >= 1.5 * min(tokens, other_tokens):
            each = (seconds - other_seconds) / (tokens - other_tokens)
            fixed, (least, most) = seconds - tokens * each, TOKEN_COSTS
            self._tokens.append(min(max(each / fixed, least), most) if fixed > 0 else most)
            self.token = statistics.median(self._tokens)
        if draft_steps and seconds:
            self._steps.append(draft_seconds / draft_steps / seconds * (1 + tokens * self.token))
            self.draft_step = statistics.median(self._steps)


def check_draft(model: "Model", draft: "Model") -> None:
    """Vocabularies may differ in the rows that only pad them."""
    if model.file.tokens.token_bytes == draft.file.tokens.token_bytes:
        return
    pairs = zip_longest(model.text.token_bytes, draft.text.token_bytes, fillvalue=b"")
    for token, (own, other) in enumerate(pairs):
        if own != other:
            raise HdccError(
                f"a draft must have the model's tokens, but token {token} is {own!r} in the model "
                f"and {other!r} in the draft"
            )
