"""One reply as it is written: from each row of logits, a token, its text, and whether to stop."""

import hashlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from ..errors import HdccError
from ..fast.stops import find_stop
from ..feeds import Logits, Tokens
from .request import Request

if TYPE_CHECKING:
    from ..model import Model

Finish = Literal["stop", "length", "cancelled", "error"]
RECEIPT_VERSION = 1
Q24 = 2.0**-24


class Step(NamedTuple):
    token: int | None
    """None if the reply ended without one. A stop token is no part of a reply."""
    text: str
    """What can now be shown: whole characters that cannot be the start of a stop string."""
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    """The likeliest tokens, with their log-probabilities."""
    finish: Finish | None = None


class Generation:
    """It knows nothing of streams or batches, so nothing of those can change a reply."""

    def __init__(self, model: "Model", request: Request, with_text: bool = True) -> None:
        self.model, self.request = model, request
        self.tokens: list[int] = []
        self.finish_reason: Finish | None = None
        self.stop_string: str | None = None
        self.error: Exception | None = None
        self.cancelled = False
        self.cached_tokens = 0
        """How many of the prompt's tokens did not have to be read."""
        self.guesses = self.guesses_held = 0
        """Of speculative decoding: how many were checked, and how many of them were right."""
        self.shown_bytes = self.decoded_bytes = 0
        self._ids = request.prompt
        self._pieces: list[str] = []
        self._held = b""
        self._stops = [string.encode() for string in request.stop_strings]
        self._logits_hash = hashlib.sha256() if request.receipt else None
        self._detokenizer = self._constraint = None
        if with_text and model.file.packed_tokenizer:
            after = () if request.starts_text else request.prompt
            self._detokenizer = model.text.detokenizer(after)
        if request.matcher:
            from .constraints import Constraint

            self._constraint = Constraint(request.matcher, model.vocabulary)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def sequence(self) -> Tokens:
        """The prompt, and the reply so far."""
        return self._ids[: len(self.request.prompt) + len(self.tokens)]

    def forced_tokens(self) -> list[int]:
        """Those that must come next, under a grammar."""
        return self._constraint.forced() if self._constraint else []

    def cancel(self) -> None:
        """Ends it before the next pass. Any thread may call this."""
        self.cancelled = True

    def take(self, logits: Logits) -> Step:
        """`logits` are those of the last token of `sequence`."""
        request, engine, history = self.request, self.model.engine, self.sequence
        if self._logits_hash:
            self._logits_hash.update(logits.astype("<f4", copy=False).data)
        mask = self._constraint.mask() if self._constraint else None
        token = engine.sample(
            logits, request.sampling, len(history), history, len(request.prompt), mask
        )
        if token in request.stop_tokens:
            return self.end("stop")
        self._append(token, len(history))

        finish: Finish | None = "length" if len(self.tokens) == request.max_tokens else None
        if self._constraint and self._constraint.take(token):
            finish = "stop"
        text = self._show(self._detokenizer.push(token)) if self._detokenizer else ""
        if finish or self.stop_string:
            text += self.end(finish or "stop").text
        if request.logprobs is None:
            return Step(token, text, finish=self.finish_reason)
        own, top = engine.log_probabilities(logits, token, request.logprobs)
        alternatives = [(other, logprob * Q24) for other, logprob in top]
        return Step(token, text, own * Q24, alternatives, self.finish_reason)

    def end(self, reason: Finish) -> Step:
        """Gives the text that was held back, unless it turns out to hold a stop string."""
        text = ""
        if self._detokenizer and not self.stop_string:
            text = self._show(self._detokenizer.flush(), last=True)
        self.finish_reason = "stop" if self.stop_string else reason
        return Step(None, text, finish=self.finish_reason)

    def fail(self, error: Exception) -> Step:
        self.error, self.finish_reason = error, "error"
        return Step(None, "", finish="error")

    def _append(self, token: int, position: int) -> None:
        if position == len(self._ids):
            self._ids = np.concatenate([self._ids, np.empty(position, np.uint32)])
        self._ids[position] = token
        self.tokens.append(token)

    def _show(self, piece: str, last: bool = False) -> str:
        if self._stops:
            self.decoded_bytes += len(more := piece.encode())
            text = self._held + more
            sure, found = find_stop(text, self._stops)
            if found is not None:
                self.stop_string = self.request.stop_strings[found]
            elif last:
                sure = len(text)
            piece, self._held = text[:sure].decode(), text[sure:]
            self.shown_bytes += sure
        self._pieces.append(piece)
        return piece

    def receipt(self) -> dict[str, Any]:
        """What `replay` needs to write this reply again. It holds the prompt and the reply."""
        if not self._logits_hash:
            raise HdccError("a receipt must be asked for beforehand, with receipt=True")
        if self.finish_reason in (None, "error"):
            raise HdccError("only a reply that has ended without an error has a receipt")
        request = self.request
        settings = {name: _plain(value) for name, value in request.settings.items()}
        settings.pop("seed", None)
        optional = {"stop": [*request.stop_strings], "grammar": request.grammar}
        return {
            "version": RECEIPT_VERSION,
            "model": self.model.digest,
            "request": {
                "prompt": request.prompt.tolist(),
                "max_tokens": request.max_tokens,
                "stop_tokens": sorted(request.stop_tokens),
                "starts_text": request.starts_text,
                **{name: value for name, value in optional.items() if value},
                **settings,
            },
            "seed": request.sampling.seed,
            "tokens": [*self.tokens],
            "text": self.text,
            "finish_reason": self.finish_reason,
            "logits_sha256": self._logits_hash.hexdigest(),
        }


def _plain(setting: Any) -> Any:
    """As JSON holds it, with strings for keys, none of NumPy's numbers, and null for -infinity."""
    if isinstance(setting, dict):
        return {
            str(token): float(bias) if bias > -math.inf else None for token, bias in setting.items()
        }
    return setting.item() if isinstance(setting, np.generic) else setting
